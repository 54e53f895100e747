"""image-classification on tiny local models, against transformers' own pipeline and passes."""

import csv
import io
import json
import shutil
import sys
from base64 import b64decode
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from harness import assert_close, assert_identical, exported, on_ranks
from PIL import Image
from toys import StopAt, fit

from acctrain import UsageError
from acctrain.cli import main
from acctrain.cli.predict import predict
from acctrain.data.batches import Batcher
from acctrain.errors import collecting_warnings
from acctrain.recipes import ImageClassification
from acctrain.recipes.image_classification.batches import pixel_values

CLASSES = {"bright/left": (0, 255), "bright/right": (1, 255), "dim/left": (0, 130)}
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 48, "patch_size": 8}
CONFIGS = {
    "dinov2": partial(transformers.Dinov2Config, **SMALL, mlp_ratio=2),
    "vit": partial(transformers.ViTConfig, **SMALL, intermediate_size=32),
    "resnet": partial(transformers.ResNetConfig, embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
    "regnet": partial(transformers.RegNetConfig, embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], groups_width=4),
    "deit": partial(transformers.DeiTConfig, **SMALL, architectures=["DeiTForImageClassificationWithTeacher"]),
    "dinov2_with_registers": partial(transformers.Dinov2WithRegistersConfig, **SMALL, mlp_ratio=2),
    "convnext": partial(transformers.ConvNextConfig, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "swin": partial(transformers.SwinConfig, image_size=32, embed_dim=8, depths=[1], num_heads=[2], window_size=4),
}
SETTINGS = {"steps": 6, "batch_size": 6, "lr": 1e-3, "precision": "fp32"}


def save_base(folder, kind="dinov2", **head):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(CONFIGS[kind](**head or {"num_labels": 7}))
    for name, tensor in model.state_dict().items():
        if name.endswith(("lambda1", "running_mean", "running_var", ".bias", "normalization.weight")):
            tensor.uniform_(0.2, 0.6)
    model.save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    transformers.BitImageProcessorPil(**sizes).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """One half of each is lit, so that mirroring would spoil the classes."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for label, (half, level) in CLASSES.items():
        (folder / label).mkdir(parents=True)
        for number in range(10):
            pixels = random.integers(0, 20, (20 + number, 44, 3), np.uint8)
            pixels[:, 22 * half : 22 * half + 22] = level
            image = Image.fromarray(pixels).convert(["RGB", "L", "P"][number % 3], palette=Image.Palette.ADAPTIVE)
            image.save(folder / label / f"{number}.{'png' if number % 3 else 'jpg'}")
    return folder


def files_of(folder):
    return {str(path.relative_to(folder)): str(path.parent.relative_to(folder)) for path in sorted(folder.rglob("*.*"))}


def predicted(run, source, output, **columns):
    predict(run / "model", str(source), output, **columns)
    return [*map(json.loads, output.read_text().splitlines())]


def built(**fields):
    recipe = ImageClassification(**fields)
    return recipe, recipe.build_data()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.long] * (number > 2)) for number, kind in enumerate(CONFIGS)]
)
def test_the_pipeline_gives_the_scores_of_evaluation_and_of_predict(tmp_path, photos, kind):
    size = {"swin": None, "resnet": 40, "regnet": 40, "convnext": 40}.get(kind, 24)
    source = {"train": str(photos), "eval": str(photos)}
    recipe = ImageClassification(model=save_base(tmp_path / "base", kind), image_size=size, **source)
    metrics = fit(recipe, tmp_path / "run", **SETTINGS | {"precision": "bf16"}).result.metrics
    classify, files = transformers.pipeline("image-classification", str(tmp_path / "run/model")), files_of(photos)
    answers = classify([str(photos / name) for name in files])
    scores = [{one["label"]: one["score"] for one in answer} for answer in answers]
    losses = [-np.log(own[label]) for own, label in zip(scores, files.values(), strict=True)]
    assert metrics["eval/loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert metrics["eval/accuracy"] == np.mean(np.array([own[0]["label"] for own in answers]) == [*files.values()])
    assert predicted(tmp_path / "run", photos, tmp_path / "out.jsonl") == [
        {"image": name, "label": label, "predicted_label": best["label"]}
        | {"confidence": pytest.approx(best["score"], abs=1e-4)}
        for (name, label), (best, *_) in zip(files.items(), answers, strict=True)
    ]


@pytest.mark.parametrize("kind", ["dinov2", pytest.param("vit", marks=pytest.mark.long), "resnet", "regnet"])
def test_a_training_pass_has_the_gradient_of_transformers_own(tmp_path, photos, kind):
    size = 32 if kind.endswith("net") else 24
    recipe, data = built(model=save_base(tmp_path / "base", kind), train=str(photos), image_size=size)
    model, batch = recipe.build_model(), data.collate([data.train[index] for index in range(0, 27, 3)])
    plain = transformers.AutoModelForImageClassification.from_pretrained(recipe.model)  # so its BatchNorm is frozen
    head = next(model.classifier.parameters())
    assert not head.any()
    torch.nn.init.normal_(head, std=0.02)  # or the rest would get no gradient
    plain.classifier, plain.config.num_labels = model.classifier, 3
    options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    names = [name for name, _ in plain.named_parameters() if "position_emb" not in name and "mask_token" not in name]

    def gradient(loss, model):
        return torch.cat([one.flatten() for one in torch.autograd.grad(loss, [*map(model.get_parameter, names)])])

    for in_bf16, tolerance in ((False, 1e-5), (True, 0.05)):
        with torch.autocast("cpu", enabled=in_bf16):
            loss = recipe.loss(model, batch)["loss"]
            wanted = plain(pixel_values(batch), labels=batch["labels"], **options).loss
        expected = gradient(wanted, plain)
        assert (gradient(loss.total / loss.count, model) - expected).norm() < tolerance * expected.norm()


def test_a_strided_shortcut_of_few_channels_has_the_right_gradient(tmp_path, photos):
    """With the channels last, oneDNN's own backward pass for it aborts the process."""
    base = save_base(tmp_path / "base", "resnet", embedding_size=4, hidden_sizes=[4, 8])
    recipe, data = built(model=base, train=str(photos), image_size=32)
    model, batch = recipe.build_model(), data.collate([data.train[index] for index in range(9)])
    plain = transformers.AutoModelForImageClassification.from_pretrained(base)
    gradients = [
        torch.autograd.grad(one.resnet(pixels).pooler_output.sum(), [*one.resnet.parameters()])
        for one, pixels in ((model, pixel_values(batch)), (plain, pixel_values(batch).contiguous()))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_it_learns_and_every_command_takes_its_run(tmp_path, photos, base, capsys):
    def command(*words):
        capsys.readouterr()
        assert not main([*map(str, words)])
        return capsys.readouterr().out

    run = tmp_path / "run"
    recipe = ImageClassification(model=base, train=str(photos), eval_fraction=0.3)
    assert fit(recipe, run, **SETTINGS | {"steps": 80, "lr": 4e-3}).result.metrics["eval/accuracy"] == 1
    one = command("predict", run, photos / "dim/left/1.png").splitlines()
    assert [row["predicted_label"] for row in csv.DictReader(one)] == ["dim/left"]

    # Only one branch of the classes, under another top folder, and with a picture in the wrong class.
    shutil.copytree(photos / "bright", other := tmp_path / "other/top/bright")
    shutil.copy(photos / "dim/left/0.jpg", other / "right/<b>.jpg")
    assert json.loads(command("evaluate", run, tmp_path / "other", "--json"))["eval/accuracy"] == 20 / 21
    recipe = ImageClassification(model=str(run / "model"), train=str(photos), eval=str(tmp_path / "other"))
    fit(recipe, again := tmp_path / "again", **SETTINGS | {"steps": 1, "lr": 1e-9})
    (mistake,) = json.loads((again / "tables.json").read_text())["Most confident mistakes"]
    assert (mistake["file"], mistake["predicted"]) == ("top/bright/right/<b>.jpg", "dim/left")
    shown = np.asarray(Image.open(io.BytesIO(b64decode(jpeg := mistake["picture"]["jpeg"]))))
    assert abs(shown[:, :40].mean() - 130) < 3
    command("report", again)
    page = (again / "report.html").read_text()
    assert f'src="data:image/jpeg;base64,{jpeg}"' in page
    assert "&lt;b&gt;.jpg" in page
    assert not any(jpeg[:80] in (again / name).read_text() for name in ("metrics.jsonl", "result.json"))


def test_every_source_gives_the_same_data_and_the_same_predictions(tmp_path, photos, base):
    import datasets

    files = files_of(photos)
    shutil.copytree(photos, tmp_path / "moved/photos")
    rows = ["File Name;Class", *(f"photos/{name}".replace("/", "\\") + f";{label}" for name, label in files.items())]
    (tmp_path / "moved/table.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=[*CLASSES][::-1])})
    cells = [{"bytes": (photos / name).read_bytes(), "path": name} for name in files]
    dataset = datasets.Dataset.from_dict({"img": cells, "label": [*files.values()]}, features)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "data.parquet")
    sources = [shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "moved", "photos"), f"{photos}/*/*/*"]
    sources += [tmp_path / name for name in ("moved/table.csv", "saved", "data.parquet")]

    recipe, data = built(model=base, train=str(photos))
    fit(recipe, run := tmp_path / "run", **SETTINGS)
    wanted = [row["confidence"] for row in predicted(run, photos, tmp_path / "out.jsonl")]
    for source in sources:
        _, other = built(model=base, train=str(source))
        assert other.fingerprint == data.fingerprint
        np.testing.assert_equal([*other.eval], [*data.eval])
        answers = predicted(run, source, tmp_path / "out.jsonl")
        assert [row["confidence"] for row in answers] == wanted
    assert [row["img"] for row in answers] == [*files]


def test_split_folders_are_the_split_and_what_cannot_be_read_is_named_each_time(tmp_path, photos, base):
    shutil.copytree(photos, tmp_path / "data/train")
    shutil.copytree(photos / "dim", tmp_path / "data/test/dim")
    (broken := tmp_path / "data/train/dim/left/1.png").write_bytes(broken.read_bytes()[:80])
    for _ in range(2):
        with collecting_warnings("acctrain") as warnings:
            recipe, data = built(model=base, train=str(tmp_path / "data"))
        assert "Dropped 1 row whose picture is broken" in warnings[0]
        assert "train/dim/left/1.png" in warnings[0]
    assert len(data.train) == 29
    assert [recipe.reading.task.show(example.label) for example in data.eval] == ["dim/left"] * 10

    fit(recipe, tmp_path / "run", StopAt(2), **SETTINGS)
    rows = predicted(tmp_path / "run", tmp_path / "data", tmp_path / "out.jsonl")
    assert {row["label"] for row in rows} == {*CLASSES}
    assert [row["image"] for row in rows if row["predicted_label"] is None] == ["train/dim/left/1.png"]
    shutil.copy(photos / "dim/left/1.png", broken)
    assert len(built(model=base, train=str(tmp_path / "data"))[1].train) == 30
    shutil.copy(photos / "dim/left/1.png", tmp_path / "data/train/dim/left/2.png")
    broken.unlink()
    with pytest.raises(UsageError, match="data"):
        fit(ImageClassification(model=base, train=str(tmp_path / "data")), tmp_path / "run", **SETTINGS)


def test_augmentation_depends_on_the_step_alone_and_mirrors_only_when_asked(photos, base):
    def inputs(data, seed, processes=1, micro_batch_size=None):
        found = {}
        for batcher in (Batcher(data, micro_batch_size, rank, processes) for rank in range(processes)):
            for micro in batcher.collated(batcher.cut(data.train, range(10), seed)).micro_batches:
                found |= zip(micro.indices, pixel_values(micro.collated), strict=True)
        return torch.stack([found[index] for index in range(10)])

    def share_mirrored(data):
        values = torch.cat([inputs(data, seed) for seed in range(20)])
        return (values[..., :16].mean((1, 2, 3)) < values[..., 16:].mean((1, 2, 3))).float().mean()

    make = partial(built, model=base, train=str(photos), eval_fraction=0)
    usual, plain = make()[1], make(augment=False)[1]
    torch.testing.assert_close(inputs(usual, 1, processes=3), inputs(usual, 1))
    torch.testing.assert_close(inputs(usual, 1, micro_batch_size=4), inputs(usual, 1))
    assert (inputs(usual, 1) - inputs(usual, 2)).abs().mean((1, 2, 3)).min() > 0.01
    assert torch.equal(inputs(plain, 1), inputs(plain, 2))
    assert share_mirrored(usual) == 0
    assert 0.35 < share_mirrored(make(mirror=True)[1]) < 0.65


def test_a_resume_is_exact_and_batch_norm_does_not_see_the_micro_batches(tmp_path, photos):
    make = partial(ImageClassification, model=save_base(tmp_path / "base", "resnet"), train=str(photos), mirror=True)
    fit(make(), tmp_path / "whole", **SETTINGS)
    assert fit(make(), tmp_path / "broken", StopAt(2), **SETTINGS).result.step == 2
    fit(make(), tmp_path / "broken", **SETTINGS)
    assert_identical(exported(tmp_path / "broken"), exported(tmp_path / "whole"))
    fit(make(), tmp_path / "single", **SETTINGS, micro_batch_size=1)
    assert_close(exported(tmp_path / "single"), exported(tmp_path / "whole"))


def train_all(fields, folder, precision):
    return [
        fit(ImageClassification(**own), folder / str(number), **SETTINGS | {"precision": precision}).result.metrics
        for number, own in enumerate(fields)
    ]


@pytest.mark.parametrize(
    ("how", "precision"),
    [("torchrun", "fp32"), *(pytest.param("fsdp", kind, marks=pytest.mark.long) for kind in ("fp32", "bf16"))],
)
def test_two_processes_train_the_same_model(tmp_path, photos, base, how, precision):
    fields = [{"model": model, "train": str(photos)} for model in (base, save_base(tmp_path / "resnet", "resnet"))]
    two = on_ranks(2, train_all, fields, tmp_path / "two", precision, how=how)[0]
    for metrics, expected in zip(two, train_all(fields, tmp_path / "one", precision), strict=True):
        for name in ("train/loss", "train/grad_norm", "eval/loss"):
            assert metrics[name] == pytest.approx(expected[name], rel=1e-4 if precision == "fp32" else 0.05)


def on_the_stand_in(fields, folder):
    import built_in
    import stand_in

    stand_in.install()
    trainer = fit(ImageClassification(**fields), folder, counter := built_in.Waits(stand_in.waits), **SETTINGS)
    assert next(trainer.model.parameters()).device.type == stand_in.NAME
    return trainer.result.metrics, counter.by_step, predicted(folder, fields["train"], folder / "out.jsonl")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_an_update_waits_for_a_device_once_and_gives_the_cpu_s_result(tmp_path, photos, kind):
    fields = {"model": save_base(tmp_path / "base", kind), "train": str(photos), "class_weights": "balanced"}
    metrics, waits, rows = on_ranks(1, on_the_stand_in, fields, tmp_path / "device", how="python")[0]
    assert [len(own) for own in waits.values()] == [1] * 4, waits
    expected = fit(ImageClassification(**fields), tmp_path / "cpu", **SETTINGS).result.metrics
    assert metrics["eval/loss"] == pytest.approx(expected["eval/loss"], rel=1e-4)
    on_cpu = predicted(tmp_path / "cpu", photos, tmp_path / "out.jsonl")
    assert [row["confidence"] for row in rows] == pytest.approx([row["confidence"] for row in on_cpu], abs=2e-4)


def test_small_pictures_get_a_smaller_size_where_the_model_allows(tmp_path, photos):
    for kind, size in (("dinov2", 112), ("resnet", 128), ("swin", 224)):
        CONFIGS[kind]().save_pretrained(tmp_path / kind)
        transformers.ViTImageProcessorPil().save_pretrained(tmp_path / kind)
        assert built(model=str(tmp_path / kind), train=str(photos))[0].describe()["image_size"] == size
    with pytest.raises(UsageError, match="only at its own size, 224"):
        built(model=str(tmp_path / "swin"), train=str(photos), image_size=64)


def test_refusals(tmp_path, photos, base, encoder, monkeypatch):
    def refused(message, **fields):
        with pytest.raises(UsageError, match=message):
            built(**{"model": base, "train": str(photos)} | fields)

    refused("multiple of 8 up to 1024, such as 32", image_size=30)
    refused("not one of transformers' own models for pictures", model=encoder)
    refused("its folders are its labels", label_column="kind")
    rows = [{"image": str(photos / name), "label": [label]} for name, label in files_of(photos).items()]
    rows[4]["label"].append("other")
    (tmp_path / "lists.jsonl").write_text("\n".join(map(json.dumps, rows)))
    refused(r"lists.jsonl, line 5: .* Give each picture one", train=str(tmp_path / "lists.jsonl"))
    refused("cannot be both", train=str(tmp_path / "lists.jsonl"), label_column="image")
    shutil.copytree(base, tmp_path / "bgr")
    transformers.MobileViTImageProcessorPil().save_pretrained(tmp_path / "bgr")
    refused("square RGB", model=str(tmp_path / "bgr"))
    monkeypatch.setitem(sys.modules, "PIL", None)
    refused(r"pip install pillow.*images")


@pytest.mark.parametrize("names", [[*CLASSES], [*CLASSES][::-1], ["cat", "dog", "hen"]])
def test_a_pretrained_head_is_kept_only_for_the_same_classes(tmp_path, photos, names):
    base = save_base(tmp_path, id2label=dict(enumerate(names)))
    model = built(model=base, train=str(photos))[0].build_model()
    theirs = transformers.AutoModelForImageClassification.from_pretrained(base).classifier
    for own, trained in zip(model.classifier.parameters(), theirs.parameters(), strict=True):
        rows = [trained[names.index(name)] if name in names else 0 * trained[0] for name in CLASSES]
        assert torch.equal(own, torch.stack(rows))
