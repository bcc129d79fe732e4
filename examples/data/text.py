"""Train an MLP on the word counts of texts in JSON Lines, with a separate test file."""

import json
import random
from pathlib import Path

import fedpeel

random.seed(0)
OPINIONS = {"positive": ["great", "lovely", "superb"], "negative": ["awful", "broken", "dull"]}
Path("reviews").mkdir(exist_ok=True)
for split, orders in (("train", range(160)), ("test", range(160, 200))):
    with Path(f"reviews/{split}.jsonl").open("w") as file:
        for order in orders:
            label, domain = random.choice(list(OPINIONS)), random.choice(["book", "kettle"])
            text = f"Order {order}: a {random.choice(OPINIONS[label])} {domain}."
            print(json.dumps({"text": text, "label": label, "domain": domain}), file=file)

fedpeel.run(data={"name": "reviews", "words": 1000}, optimizer="adamw", rounds=2, engine="inline")
