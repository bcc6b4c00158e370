import subprocess
import sys

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Image

from immo.config.data import DataSettings
from immo.tasks import load_for_training, load_task
from immo.tasks.benchmarks.hub import hub_dataset
from immo.utils.errors import UserError
from tests.tasks.samples import load, picture, write, write_parquet

ANIMALS = ("otter", "heron", "newt")


def labelled(labels, names=ANIMALS, **columns):
    return Dataset.from_dict({**columns, "label": labels}).cast_column("label", ClassLabel(names=list(names)))


def saved(dataset, folder, how="save_to_disk"):
    path = folder / ("saved" if how == "save_to_disk" else "q.parquet")
    getattr(dataset, how)(str(path))
    return path


def photos(labels):
    images = [{"bytes": picture(shade), "path": None} for shade in range(len(labels))]
    return labelled(labels, image=images).cast_column("image", Image())


@pytest.mark.parametrize("how", ["save_to_disk", "to_parquet"])
def test_class_labels_give_the_choices_and_the_answer(tmp_path, how):
    examples = load(saved(labelled([2, 0, -1], question=["Q"] * 3), tmp_path, how))
    assert [(e.problem.choices, e.answer) for e in examples] == [
        (ANIMALS, a) for a in ("newt", "otter", None)
    ]


def test_photos_with_class_labels(tmp_path):
    path = saved(photos([2, 2]), tmp_path)
    example = load(path, question="What?")[1]
    assert (example.problem.choices, example.answer, example.groups) == (ANIMALS, "newt", ("newt",))
    assert example.problem.image.read() == picture(1)
    assert load(path, question="What?", choices=["newt", "otter"])[0].answer == "newt"
    assert load(path, question="What?", choices=["mammal", "bird", "amphibian"])[0].answer == "amphibian"


@pytest.mark.parametrize(
    ("names", "choices", "answer"),
    [
        ("ABC", ["C", "A", "B"], "A"),
        (["choice1", "choice2"], ["2", "1"], "1"),
        (ANIMALS, ["heron", "newt"], "heron"),
    ],
)
def test_class_labels_beside_choices(tmp_path, names, choices, answer):
    [example] = load(saved(labelled([1], names, question=["Q"], choices=[choices]), tmp_path, "to_parquet"))
    assert (example.problem.choices, example.answer) == (tuple(choices), answer)


def questions(name, count):
    return Dataset.from_dict({"question": [f"{name} {n}" for n in range(count)], "answer": ["x"] * count})


def first_words(task):
    return {example.problem.question.split()[0] for example in task.examples}


def test_a_saved_data_set_keeps_its_splits(tmp_path):
    splits = {name: questions(name, 3) for name in ("train", "validation", "dev", "test", "testmini")}
    name, settings = str(saved(DatasetDict(splits), tmp_path)), DataSettings()
    assert [first_words(task) for task in load_for_training(name, settings)] == [{"train"}, {"validation"}]
    test = load_task(name, settings)
    assert (first_words(test), test.examples[0].id) == ({"test"}, "test-1")
    assert first_words(load_task(name, settings, "testmini")) == {"testmini"}
    assert test.examples[0] in load_task(name, settings, "all").examples
    with pytest.raises(UserError, match=r"no mini split.*testmini"):
        load_task(name, settings, "mini")


@pytest.mark.parametrize("others", [[], ["validation"], ["test"]])
def test_nothing_that_is_reported_is_trained_or_validated_on(tmp_path, others):
    dataset = DatasetDict({name: questions(name, 20) for name in ["train", *others]})
    name, settings = str(saved(dataset, tmp_path)), DataSettings()
    tasks = [*load_for_training(name, settings), load_task(name, settings, trained=True)]
    asked = [example.problem.question for task in tasks for example in task.examples]
    assert all(task.examples for task in tasks) and len(asked) == len(set(asked)) == 20 * len(dataset)


def test_a_damaged_folder_is_refused(tmp_path):
    path = saved(questions("Q", 2), tmp_path)
    write(next(path.glob("*.arrow")), "cut")
    with pytest.raises(UserError, match="cannot be read as a saved data set"):
        load(path)


def test_reading_a_saved_data_set_imports_no_torch(tmp_path):
    program = (
        "import sys; from immo.tasks import load_task; from immo.config.data import DataSettings;"
        "print(load_task(sys.argv[1], DataSettings()).size, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program, str(saved(questions("Q", 2), tmp_path))]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "2 False\n"


@pytest.fixture
def cached(hub_out_of_reach, tmp_path):
    """made/sums, with two subsets, where the library keeps what it has downloaded."""
    card = "".join(
        f"- config_name: {subset}\n  data_files:\n  - split: test\n    path: {subset}.parquet\n"
        for subset in ("main", "hard")
    )
    write(tmp_path / "sums/README.md", f"---\nconfigs:\n{card}---\n")
    for subset in ("main", "hard"):
        write_parquet(tmp_path / f"sums/{subset}.parquet", [{"task": subset, "result": "Add.\n#### 24"}])
        datasets.load_dataset(str(tmp_path / "sums"), subset)
    (tmp_path / "cache/sums").rename(tmp_path / "cache/made___sums")


def test_a_hub_data_set_by_its_id(cached):
    settings = DataSettings(columns={"question": "task", "answer": "result"})
    [example] = load_task("made/sums:hard", settings).examples
    assert (example.problem.question, example.answer, example.rationales) == ("hard", "24", ("Add.",))
    with pytest.raises(UserError, match=r"'task', 'result'.*data\.columns\.question"):
        load_task("made/sums:main", DataSettings())
    with pytest.raises(UserError, match=r"several subsets: .*hard.*made/sums:SUBSET"):
        load_task("made/sums", settings)
    with pytest.raises(UserError, match="Cannot get made/other from the Hugging Face Hub"):
        load_task("made/other", settings)


def test_the_library_asks_for_a_subset_before_any_download_too(cached, tmp_path):
    with pytest.raises(UserError, match=r"several subsets: 'main', 'hard'"):
        hub_dataset(str(tmp_path / "sums"), "")


@pytest.mark.parametrize("name", ["data/photos", "other/quiz.csv", "./photos"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(hub_out_of_reach, tmp_path, monkeypatch, name):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"does not exist|Unknown task"):
        load_task(name, DataSettings())
