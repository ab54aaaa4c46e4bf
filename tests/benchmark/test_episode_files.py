import csv
import io
from pathlib import Path

import pandas as pd
import pytest
import torch

import fsbench
from fsbench.storage.episode_files import EpisodeFile
from helpers import FIXTURES, Pixels, cli, split_of, write_folder


def export(*arguments):
    result = cli("episodes", "export", "--episodes", 12, *arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("options", [{"shots": 2, "ways": 3, "episode_seed": 7}, {"sampler": "meta-dataset"}])
def test_exported_episodes_come_back_with_their_fingerprint_and_score(options):
    export(*(f"--{key.replace('_', '-')}={value}" for key, value in options.items()), "--output", "e.csv")
    drawn = fsbench.run(Pixels, dataset="glyphs", episodes=12, **options).iloc[0]
    listed = fsbench.run(Pixels, dataset="glyphs", episodes_from="e.csv").iloc[0]
    same = ["fingerprint", "accuracy", "ways", "shots", "episodes"]
    assert listed[same].equals(drawn[same]) and listed.sampler == "file"
    assert "from a file" in cli("table", "--notes", "all").stdout


def test_the_version_1_sample_is_still_the_samplers_episodes():
    listed = fsbench.run(Pixels, dataset="glyphs", episodes_from=FIXTURES / "episodes-v1.csv")
    assert (
        listed.fingerprint[0]
        == fsbench.run(Pixels, dataset="glyphs", ways=2, shots=1, queries=2, episodes=2).fingerprint[0]
    )


def test_the_file_names_real_files_and_keeps_users_text_as_text(tmp_path):
    folder = write_folder(tmp_path / "mine", names=["=1+1", 'a,"b"', "é c", "007", "-x"])
    text = export("--dataset", folder)
    rows = list(csv.DictReader(io.StringIO(text)))
    assert len(rows) == 12 * 50 and not any(value.startswith(("=", "-")) for row in rows for value in row.values())
    assert all((folder / row["image"].lstrip("'")).parent.samefile(folder / row["class"].lstrip("'")) for row in rows)
    Path("e.csv").write_text(text)
    assert fsbench.run(Pixels, dataset=folder, episodes_from="e.csv").accuracy[0] == 100


def test_without_labels_neither_the_row_order_nor_the_csv_dialect_matters(folder):
    lines = [line.rpartition(",")[0] for line in export("--dataset", folder).splitlines()]
    variants = {
        "plain": "\n".join(lines),
        "sorted": "\n".join([lines[0], *sorted(lines[1:], reverse=True)]),
        "excel": "\ufeffEpisodes;;;\r\n\r\n"
        + "\r\n".join([lines[0].upper(), *lines[1:]]).replace(",", ";").replace("/", "\\"),
    }
    found = []
    for name, text in variants.items():
        Path(name).write_bytes(text.encode())
        found.append(EpisodeFile.read(Path(name)).on(split_of(folder)))
    assert len({episodes.fingerprint for episodes in found}) == 1
    assert len({batch.query_labels[0, 0] for batch in found[1].batches()}) > 2, "position gives the class away"


GOOD = "episode,role,class,image\n0,support,a,class0/0.png\n0,support,b,class1/0.png\n0,query,a,class0/1.png\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD.replace("role", "part"), "no header row"),
        (GOOD.replace("query", "test"), "Line 4 of e.csv has the role 'test'"),
        (GOOD.replace("class0/1.png", "class9/1.png"), "Line 4 of e.csv names 'class9/1.png'"),
        (GOOD.replace("class0/1.png", "class0/0.png"), "repeats the image of line 2"),
        (GOOD.replace("query,a", "query,b"), "other classes than"),
        (GOOD + "0,query,c,class2/0.png", "a support image for each class"),
        (GOOD.replace("query", "support"), "a query"),
        (GOOD.replace("image\n", "image,label\n").replace("png\n", "png,1\n"), "number its 2 classes from 0"),
    ],
)
def test_a_bad_episode_file_is_explained(text, message, folder):
    Path("e.csv").write_text(text)
    result = cli("run", "--method", "centroid", "--dataset", folder, "--episodes-from", "e.csv")
    assert result.exit_code == 2 and message in result.stderr


def test_a_fixed_way_method_is_trained_for_the_files_ways_unless_they_vary(folder):
    Path("e.csv").write_text(GOOD)
    options = {"dataset": folder, "train_on": "glyphs", "preset": "smoke", "episodes_from": "e.csv"}
    assert fsbench.run("maml", **options).accuracy[0] in (0, 100)
    Path("e.csv").write_text(export("--dataset", folder, "--sampler", "meta-dataset"))
    with pytest.raises(fsbench.FsbenchError, match="the episode file varies them"):
        fsbench.run("maml", **options)


@pytest.mark.parametrize("stage", ["predict", "embed"])
def test_queries_that_the_file_groups_by_class_reach_a_method_in_an_order_that_says_nothing(stage):
    class ByPlace(Pixels):
        def predict(self, support, labels, query):
            return torch.eye(5).repeat_interleave(5, dim=0)

    class EmbedsByPlace(Pixels):
        def adapt(self, images):
            return None

        def embed(self, images, state):
            return torch.eye(5)[torch.arange(len(images)) * 5 // len(images)]

    rows = pd.read_csv(io.StringIO(export("--shots", 1, "--episodes", 200)), dtype=str)
    rows.sort_values(["episode", "role", "label"]).to_csv("sorted.csv", index=False)
    options = {"dataset": "glyphs", "episodes_from": "sorted.csv"}
    sound = fsbench.run(Pixels, **options).iloc[0]
    guessed = fsbench.run(ByPlace if stage == "predict" else EmbedsByPlace, **options).iloc[0]
    assert guessed.accuracy == pytest.approx(20, abs=2) and guessed.fingerprint == sound.fingerprint
    assert sound.accuracy == pytest.approx(fsbench.run(Pixels, dataset="glyphs", shots=1, episodes=200).accuracy[0])


def test_options_may_repeat_what_a_file_says_and_may_not_contradict_it():
    export("--shots", 2, "--output", "e.csv")
    options = {"dataset": "glyphs", "episodes_from": "e.csv"}
    assert len(fsbench.run(Pixels, shots=2, ways=5, queries=5, episodes=12, **options)) == 1
    for other in ({"shots": 1}, {"episodes": 5}):
        with pytest.raises(fsbench.FsbenchError, match="has no effect on an episode file"):
            fsbench.run(Pixels, **options | other)
