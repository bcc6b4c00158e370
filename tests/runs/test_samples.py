from immo.runs.samples import MOST_STEPS, add_samples, drop_samples_after, is_sampled, read_samples


def play(run, steps):
    for step in filter(is_sampled, steps):
        add_samples(run, step, [{"id": "a"}])
    return [record["step"] for record in read_samples(run)]


def test_samples_stay_few_and_evenly_spread_also_over_a_resume(tmp_path):
    assert play(tmp_path / "short", range(1, 65)) == list(range(1, 65))
    whole = play(tmp_path / "whole", range(1, 1001))
    assert whole == list(range(1, 1001, 16)) and len(whole) <= MOST_STEPS
    play(tmp_path / "broken", range(1, 270))
    drop_samples_after(tmp_path / "broken", 250)
    assert play(tmp_path / "broken", range(251, 1001)) == whole
