"""attnlab study --config=experiments/eviction.py --config.data.test=excerpt.txt

It trains nothing. First: attnlab import --model=HuggingFaceTB/SmolLM2-135M
"""

import attnlab

POLICIES, BUDGETS = ("recent", "streaming", "h2o", "tova", "key_norm"), (32, 64, 128)


def get_study():
    bounded = {
        f"{policy}, {budget}": {
            "model.attention.eviction": policy,
            "model.attention.cache_budget": budget,
        }
        for policy in POLICIES
        for budget in BUDGETS
    }
    return attnlab.Study(
        question="What does each eviction policy lose, for the size of its cache?",
        model="runs/SmolLM2-135M",
        settings={"data.window": 256},
        variants={"no limit": {}, **bounded},
        metric="perplexity",
        tests={"needle": {"data.test": "needle/44:test", "train.test_items": 64}},
    )
