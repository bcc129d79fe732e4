"""Make a site, with its images, for each of the demo's domains. Existing files are kept.

python deploy/demo_sites.py FEDERATION chalk ink photo
"""

import sys
from pathlib import Path

from PIL import Image

from fedpeel.deployment.federation import credentials
from fedpeel.deployment.federation.folder import Federation
from fedpeel.deployment.identity import Identity
from fedpeel.deployment.site.policy import OUTPUTS, Policy
from fedpeel.permissions import private_folder

HEADING = "# A site of the demo holds nothing private"
OPEN_POLICY = f"""{HEADING}, so it runs any code and withholds nothing.
roster = "*"
public-data = true
min-count = 1
files = ["*"]
references = ["*"]
outputs = {list(OUTPUTS)}
"""

federation, names = Federation(Path(sys.argv[1])), sys.argv[2:]
for name in names:
    if federation.is_revoked(name):
        continue
    policy = private_folder(federation.site(name)) / "policy.toml"
    if not policy.exists() or (
        policy.read_text().startswith(HEADING) and not Policy.read(policy).roster
    ):
        policy.write_text(OPEN_POLICY)
    # These folders are the demo's sites. A real site runs `fedpeel keys` on its own machine.
    credentials.make_node_key(policy.parent)
    Identity.make(policy.parent)
    federation.add_site(name)
federation.publish_roster()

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
