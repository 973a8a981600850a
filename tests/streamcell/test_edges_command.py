import asyncio
import contextlib
import os
import pty
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from streamcell.cli import main
from streamcell.commands.edges import edges as run_edges
from streamcell.operators.cellular.model import SOCeNN
from streamcell.stream.errors import InputError
from tests.connectors.video.cameras import PASSWORD, TOKEN, USER, mjpeg, serving
from tests.connectors.video.clips import image_file, read_clip, scene, write_clip


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(scene()).save("in.png")
    write_clip("in.mp4", 12, rate=12)
    (tmp_path / "cut.jpg").write_bytes(image_file(scene(), "JPEG")[:-300])
    return tmp_path


def edges(arguments):
    with pytest.raises(SystemExit) as end:
        main(["edges", *arguments.split()])
    return end.value.code


def test_image_to_image(folder):
    assert edges("in.png -o out.png") == edges("in.png -o grey.png --strength") == 0
    assert np.array_equal(Image.open("out.png"), SOCeNN.load().edges(scene()))
    assert np.array_equal(Image.open("grey.png"), SOCeNN.load().strength(scene()))
    assert edges("in.png -o over.jpg --overlay --region 0,0,48,64 --threshold 0.3") == 0
    assert (Image.open("over.jpg").format, Image.open("over.jpg").size) == ("JPEG", (96, 64))
    assert len(list(folder.iterdir())) == 6
    Image.fromarray(scene()).save("in.gif")
    assert edges("in.gif -o gif.png") == 0
    assert np.array_equal(Image.open("gif.png"), Image.open("out.png"))


def test_video_to_video_to_folder_and_back(folder, capsys):
    assert edges("in.mp4 -o out.mp4 --max-fps 6 --scale 0.5") == 0
    assert capsys.readouterr().err == "wrote 6 frames to out.mp4\n"
    frames = read_clip("out.mp4")
    assert [time for time, _ in frames] == pytest.approx(np.arange(6) / 6, abs=1e-4)
    assert frames[0][1].shape == (32, 48, 3)
    assert edges("in.mp4 -o frames") == 0
    (folder / "cut.jpg").rename(folder / "frames" / "cut.jpg")
    assert edges("frames -o again.mkv --fps 4") == 0
    assert "wrote 12 frames to again.mkv; left out 1, such as cut.jpg: the picture" in capsys.readouterr().err
    assert read_clip("again.mkv")[-1][0] == 2.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone.mp4 -o out.mp4", "cannot read gone.mp4: No such file"),
        ("cut.jpg -o out.png", "cut.jpg: the picture is damaged"),
        ("cut.jpg -o in.png --overwrite", "cut.jpg: the picture is damaged"),
        ("in.mp4 -o out.png", "holds one picture"),
        ("in.mp4 -o out.xyz", "must end in .mp4"),
        ("in.mp4 -o in.mp4 --overwrite", "is the input"),
        ("in.png -o in.mp4", "in.mp4 exists"),
        ("in.png -o in.png/out.png", "cannot write in.png/out.png"),
        ("in.png -o out.png --threshold 50", "--threshold: it should be less than 1"),
        ("in.png -o out.png --region 1,2", "--region must be four"),
        ("in.png -o out.png --region 1,,2,3", "--region must be four"),
        ("in.mp4 -o out.mp4 --region 0,0,500,500", "does not fit in a picture of 96x64"),
        ("in.png -o out.png --network best", "cannot read the network best"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(folder, capsys, arguments, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert edges(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_camera_gives_a_snapshot_or_one_line_about_its_password(capsys):
    # The command runs an event loop of its own, in the main thread.
    loop = asyncio.new_event_loop()
    server = serving(mjpeg([image_file(scene(), "JPEG")] * 50))
    port = loop.run_until_complete(server.__aenter__())
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        assert edges(f"http://{USER}:wrong@127.0.0.1:{port}/?token={TOKEN} -o out.png") == 1
        assert capsys.readouterr().err == (
            f"streamcell: http://127.0.0.1:{port}: it refused the login; "
            "check the user name, the password and any token\n"
        )
        assert edges(f"http://{USER}:{PASSWORD}@127.0.0.1:{port}/ -o out.png") == 0
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(server.__aexit__(None, None, None))
        loop.close()
    assert np.asarray(Image.open("out.png")).any()


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "streamcell", "edges", "in.mp4", "-o", "out.mp4"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while part := terminal.read(4096):
                shown += part
    assert b"12/12" in shown
    assert b"wrote 12 frames" in shown


def test_a_twelve_bit_picture_has_edges_and_contrast_can_be_set(tmp_path):
    (tmp_path / "in.png").write_bytes(image_file(scene()[..., 0].astype(np.uint16) * 16))
    counts = []
    for contrast in ("auto", "1000,4000", "off"):
        run_edges(str(tmp_path / "in.png"), tmp_path / "out.png", contrast=contrast, overwrite=True)
        counts.append(np.count_nonzero(Image.open(tmp_path / "out.png")))
    assert min(counts[:2]) > 90 > counts[2]
    with pytest.raises(InputError, match="--contrast: contrast must be"):
        run_edges(str(tmp_path / "in.png"), tmp_path / "out.png", contrast="9,1", overwrite=True)
