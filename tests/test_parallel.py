from onnxmpq import progress
from onnxmpq.parallel import pmap, shards, spread_shards


def test_the_shards_of_a_stage_share_one_bar_that_moves_with_each_item():
    bars, items = [], range(70)

    def display(steps, label, total):
        bars.append(bar := {"label": label, "total": total, "done": 0, "closed": False})
        for step in steps:
            yield step
            bar["done"] += 1
        bar["closed"] = True

    def job(shard):
        return [(value, bars[0]["done"]) for value in pmap(abs, shard, "Counting")]

    token = progress.display.set(display)
    try:
        parts = list(spread_shards(job, shards(items), "Counting", len(items)))
    finally:
        progress.display.reset(token)
    assert [pair for part in parts for pair in part] == [(item, item) for item in items]
    assert bars == [{"label": "Counting", "total": 70, "done": 70, "closed": True}]
