"""Write domains of the demo as folders of images, one a site. A folder with files is left alone.

python deploy/demo_sites.py FOLDER chalk ink photo
"""

import sys
from pathlib import Path

from PIL import Image

from fedpeel import data

root, names = Path(sys.argv[1]), sys.argv[2:]
if wanted := [name for name in names if not any((root / name).glob("*"))]:
    demo = data.load(data.DataSettings(), seed=0)
    for row, pixels in enumerate(demo.inputs):
        site, split = demo.domain_names[demo.domains[row]], data.SPLITS[demo.splits[row]]
        if site in wanted:
            folder = root / site / split / demo.classes[demo.labels[row]]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{row:04}.png")
