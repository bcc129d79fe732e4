"""Make a site, with its images, for each of the demo's domains. Existing files are kept.

python deploy/demo_sites.py FEDERATION chalk ink photo
"""

import sys
from pathlib import Path

from PIL import Image

from fedpeel.deployment.federation.folder import Federation

OPEN_POLICY = """\
# A site of the demo holds nothing private, so it runs any code and shows its errors.
files = ["*"]
references = ["*"]
outputs = ["weights", "class-means", "other-tensors", "scores", "analysis", "studies", "errors"]
"""

federation, names = Federation(Path(sys.argv[1])), sys.argv[2:]
for name in names:
    if not (policy := federation.site(name) / "policy.toml").exists():
        policy.parent.mkdir(parents=True, exist_ok=True)
        policy.write_text(OPEN_POLICY)
    if not federation.is_revoked(name):
        federation.add_site(name)

root = federation.path / "data"
if wanted := [name for name in names if not any((root / name).glob("*"))]:
    from fedpeel import data

    demo = data.load(data.DataSettings(), seed=0)
    for row, pixels in enumerate(demo.inputs):
        site, split = demo.domain_names[demo.domains[row]], data.SPLITS[demo.splits[row]]
        if site in wanted:
            folder = root / site / split / demo.classes[demo.labels[row]]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{row:04}.png")
