import json

from benchmarks import gpu


def test_the_gpu_benchmark_runs_at_tiny_shapes_and_both_sides_say_as_much(tmp_path, capsys):
    small = ["--set=eval.width=3", "--set=ppo.batch_size=2"]
    small += [f"--set=members.{name}.max_new_tokens=4" for name in gpu.MEMBERS]
    assert gpu.main(["--shapes=tiny", "--no-tests", "--batches=1", f"--out={tmp_path}/out.json", *small]) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(rows) == 7 == capsys.readouterr().out.count("\n| ") - 1
    words = [row["words_a_problem"] for label, row in rows.items() if label.startswith("eval")]
    assert 12 < min(words) <= max(words) <= 21
