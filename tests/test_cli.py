import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import families
import layouts
import pytest
from click.testing import CliRunner

from sfodkit import open_dataset
from sfodkit.api import demo
from sfodkit.cli import commands

OFFLINE_SCRIPT = """
import sys
def block_network(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto") or (
        event == "subprocess.Popen" and any(word in str(args[1]) for word in ("pip", "uv'"))
    ):
        print("LEAK", event, args, file=sys.stderr)
        raise OSError(event)
sys.addaudithook(block_network)
from sfodkit.cli import main
for weights in ("w.pt", "yolo11n.pt"):
    sys.argv[1:] = ["adapt", "--weights", weights, "--tgt", "kitti", "--steps", "1"]
    try:
        main()
    except SystemExit as error:
        print("EXIT", error.code, file=sys.stderr)
"""
HELP_SCRIPT = """
import sys
from sfodkit.cli import commands, main
for arguments in [[], *([name] for name in commands.commands)]:
    sys.argv[1:] = [*arguments, "--help"]
    try:
        main()
    except SystemExit as error:
        assert error.code == 0
print(*sys.modules, file=sys.stderr)
"""


def run_command(line):
    return CliRunner().invoke(commands, line.split(), catch_exceptions=False)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "w.pt"
    families.build("yolo11n").save(path)
    return path


@pytest.fixture
def workspace(checkpoint):
    shutil.copy(checkpoint, "w.pt")
    layouts.kitti(Path("kitti"))


def test_help_imports_nothing_heavy():
    completed = subprocess.run([sys.executable, "-c", HELP_SCRIPT], capture_output=True, text=True, check=True)
    assert completed.stdout.count("Usage: sfodkit") == len(commands.commands) + 1
    assert {"click", "torch", "numpy", "cv2"} & set(completed.stderr.split()) == {"click"}


@pytest.mark.parametrize("name", commands.commands)
def test_help_groups_options_and_names_their_values(name):
    text = run_command(f"{name} --help").stdout
    flags = [parameter.opts[0] for parameter in commands.commands[name].params if parameter.opts[0].startswith("--")]
    assert sorted(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)) == sorted(flags)
    general_flags = re.findall(r"^  (--[\w-]+)", text.split("\nGeneral:\n")[1], re.MULTILINE)
    assert set(general_flags) <= {"--recipe", "--plugin", "--seed"}
    assert not re.search(r" (VALUE|TEXT|INTEGER)\b", text)


@pytest.mark.slow
def test_run_is_offline_and_keeps_ultralytics_settings(workspace):
    layouts.write("kitti/training/image_2/broken.jpg", "x")
    settings = layouts.write("home/.config/Ultralytics/settings.json", '{"old": 1}')
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("YOLO_", "XDG_"))}
    environment["HOME"] = str(Path("home").resolve())
    completed = subprocess.run([sys.executable, "-c", OFFLINE_SCRIPT], capture_output=True, text=True, env=environment)
    assert re.findall(r"EXIT (\d+)", completed.stderr) == ["0", "1"], completed.stderr
    assert "LEAK" not in completed.stderr
    assert "EXIT 0\nError: weights file not found: yolo11n.pt" in completed.stderr
    assert "YOLO('yolo11n.pt')" in completed.stderr
    assert settings.read_text() == '{"old": 1}'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("adapt --weights w.pt --tgt nowhere", "not found: nowhere"),
        ("adapt --weights w.pt --tgt empty", "found no images in empty"),
        ("adapt --weights w.pt --tgt broken", "none of the 1 images could be read"),
        ("adapt --weights broken/1.jpg --tgt kitti", "not a checkpoint"),
        ("adapt model=w.pt source=kitti steps=0", "steps '0'"),
        ("adapt model=w.pt source=kitti classes=[0,7]", "there is no class 7"),
        ("adapt --model w.pt --source kitti --protocol voc", "--protocol would have no effect without --val"),
        ("adapt --weights w.pt --tgt kitti --method adabn --steps 5", "--steps would have no effect"),
        ("adapt --weights w.pt --tgt kitti --src-steps 5", "no effect with --weights"),
        ("adapt --weights w.pt --tgt kitti --loss-weights m=1 paerl=False", "CLEAN and PAERL are off"),
        ("adapt --weights w.pt --tgt kitti --labelled kitti --method pets", "needs the default method"),
        ("train model=w.pt data=kitti pretrained=false", "--pretrained would have no effect"),
        ("adapt --weights w.pt --tgt kitti --val kitti --names a,b,c", "no class in common"),
        ("adapt --weights w.pt --tgt kitti --val kitti/training/image_2", "found no labels"),
        ("adapt --weights w.pt --tgt kitti --steps 0", "steps '0': Input should be greater"),
        ("adapt --weights w.pt --tgt kitti --method focsu", "did you mean 'focus'"),
        ("adapt --weights w.pt --tgt kitti --classes car,boat", "unknown class 'boat'"),
        ("adapt --weights w.pt --tgt kitti --losses nothing", "unknown loss term 'nothing'"),
        ("adapt --weights w.pt --tgt kitti --method-options doubt", "expected pairs"),
        ("adapt --weights w.pt --tgt kitti --method-options doubt=2", "less than or equal to 1"),
        ("adapt --weights w.pt --tgt kitti --method irg", "needs the region features"),
        ("adapt --weights w.pt --tgt kitti --prior sourcemap", "did you mean 'source-map'"),
        ("adapt --weights w.pt --tgt kitti --prior empty", "has no mask for 1 of 1 images"),
        ("adapt --weights w.pt --tgt kitti --assistant ./empty", "cannot load ./empty"),
        ("adapt --weights w.pt --tgt kitti --device cpu,99", "not available"),
        ("adapt --weights w.pt --tgt kitti --tgt broken", "--tgt/--source is given 2 times; pass one directory"),
        ("adapt --weights w.pt --tgt=kitti source=broken", "--tgt/--source is given 2 times"),
        ("adapt --weights w.pt --tgt kitti --classes car --classes bus", "with commas between its values"),
        ("adapt --weights w.pt --tgt kitti --clean --no-clean", "--clean/--no-clean is given 2 times"),
        ("val --weights w.pt --data kitti --data broken data=empty", "--data is given 3 times"),
        ("adapt --resume", "found no run to resume"),
        ("adapt --weights w.pt --tgt kitti --resume --out kitti", "already exists"),
        ("adapt --weights w.pt --tgt kitti --device 99", "not available"),
        ("adapt --weights w.pt --tgt kitti --out kitti", "already exists"),
        ("adapt --weights w.pt --tgt kitti --out w.pt/run", "Not a directory"),
        ("adapt --tgt kitti", "--weights"),
        ("adapt --arch yolo11 --src kitti --tgt cityscapes", "dataset 'cityscapes' not found"),
        ("train --arch frcnn-r5 --data kitti", "did you mean 'frcnn-r50'"),
        ("val --weights w.pt --data kitti --names a", "3 classes"),
        ("val --data kitti", "either --weights or --predictions"),
        ("predict --weights w.pt --source w.pt", "is not an image"),
        ("probe --weights w.pt --data kitti --probes cam", "supported probes: swap, activation"),
        ("probe --weights w.pt --data kitti --backgrounds nowhere", "not found: nowhere"),
        ("probe --weights w.pt --data kitti --resume", "--out"),
        ("inspect empty", "found no images"),
    ],
)
@pytest.mark.slow
def test_invalid_input_gives_one_line_error_before_run(workspace, line, message):
    Path("empty").mkdir()
    layouts.write("broken/1.jpg", "x")
    result = run_command(line)
    *notices, error = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert error.startswith("Error: ")
    assert message in error
    assert all(notice.startswith("Using the recipe") for notice in notices)
    assert not Path("runs").exists()


def test_val_prints_one_json_object(workspace):
    (sample,) = open_dataset("kitti").samples
    left, top, right, bottom = next(item.box for item in sample.objects if item.name == "car")
    entry = {"file_name": sample.image.path.name, "category_name": "car", "image_id": 0, "category_id": 1}
    predictions = [([0, 0, 2, 2], 0.9), ([left, top, right - left, bottom - top], 0.8)]
    Path("predictions.json").write_text(
        json.dumps([entry | {"bbox": box, "score": score} for box, score in predictions])
    )
    scores = json.loads(
        run_command("val --predictions predictions.json --data kitti --json --protocol voc07 --classes car").stdout
    )
    assert scores["map50"] == pytest.approx(0.5)
    assert (scores["classes"]["car"]["objects"], scores["protocol"]) == (1, "voc07")


@pytest.mark.slow
def test_trained_checkpoint_runs_in_predict(workspace):
    assert "runs/train/weights/trained.pt" in run_command("train --data kitti --steps 1 --batch 2 --imgsz 64").stdout
    layouts.image("in/a/1.jpg"), layouts.image("in/b/1.jpg"), layouts.write("in/broken.png", "x")
    assert (
        "2 images (1 unreadable skipped)"
        in run_command("predict --weights runs/train/weights/trained.pt --source in").stdout
    )
    assert len(list(Path("runs/predict/images").glob("*/1.jpg"))) == 2


def test_inspect_reports_format_and_classes(workspace):
    text = run_command("inspect kitti").stdout
    assert "KITTI object" in text
    assert "1 DontCare" in text
    assert ["1", "car", "1", "1", "0"] in [line.split() for line in text.splitlines()]
    assert Path("runs/inspect/samples.jpg").is_file()
    assert "1 images and 0 video frames, with no labels" in run_command("inspect kitti/testing").stdout


@pytest.mark.slow
def test_demo_runs_end_to_end(monkeypatch):
    for name in ("SOURCE_SCENES", "TARGET_SCENES", "VAL_SCENES"):
        monkeypatch.setattr(demo, name, 4)
    text = run_command("demo --steps 1").stdout
    results = json.loads(Path("runs/demo/adapt/results.json").read_text())
    assert results["before"]["images"] == results["after"]["images"] == 4
    assert "In clear weather the source model has a mean AP50" in text
    assert "Comparison: runs/demo/before-after.jpg" in text
    assert Path("runs/demo/before-after.jpg").is_file()


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("SFODKIT_LONG_TESTS"), reason="SFODKIT_LONG_TESTS is not set")
def test_full_demo_improves_map50():
    text = run_command("demo").stdout
    results = json.loads(Path("runs/demo/adapt/results.json").read_text())
    assert results["after"]["map50"] > results["before"]["map50"] + 0.2
    assert "AP50 before" in text
