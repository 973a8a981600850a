"""`camera_state` on real clips: false alarms as they are and at dusk, and how soon each fault is told."""

import sys
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import print_table
from streamcell.connectors.video.reading import open_recording
from streamcell.operators.cellular.frames import as_raster
from streamcell.operators.cellular.survey import survey
from streamcell.operators.cellular.watch import CameraWatch

ONSET, SPELL = 5.0, 4.0  # seconds


def read_clip(path: Path) -> list[tuple[float, np.ndarray]]:
    shots = open_recording(path).shots()
    return [(shot.seconds, shot.value["image"].pixels().to_ndarray(format="gray")) for shot in shots]


def states(frames, spoil=lambda seconds, grey: grey) -> list[tuple[float, str]]:
    """Only the frames that the watch looks at are spoilt, to save time."""
    watch, last, found = CameraWatch(), 0.0, []
    for seconds, grey in frames:
        if watch.is_due(max(seconds - last, 0.001)):
            watch.look(survey(as_raster(spoil(seconds, grey))))
        last = seconds
        found.append((seconds, watch.state))
    return found


def noisy(grey, rng, deviation=2.0):
    return np.clip(grey + deviation * rng.standard_normal(grey.shape, np.float32), 0, 255).astype(np.uint8)


def faults(frames, rng):
    """Each is the state that it should raise, and what it does to a frame."""
    held = next(grey for seconds, grey in frames if seconds >= ONSET)

    def half_covered(grey):
        return noisy(np.where(np.arange(grey.shape[1]) < 0.6 * grey.shape[1], 30, grey), rng)

    def knocked(grey, share=0.03, angle=0.0):
        turn = cv2.getRotationMatrix2D((grey.shape[1] / 2, grey.shape[0] / 2), angle, 1)
        turn[:, 2] += share * grey.shape[1], share * grey.shape[0] / 2
        return cv2.warpAffine(
            grey, turn, grey.shape[::-1], flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
        )

    return {
        "Frozen": ("frozen", lambda grey: held),
        "Capped": ("blocked", lambda grey: noisy(np.full(grey.shape, 20), rng)),
        "Grey cloth": ("blocked", lambda grey: noisy(cv2.blur(grey, (301, 301)) * 0.3 + 80, rng)),
        "60% covered": ("blocked", half_covered),
        "Blur 2": ("blurred", lambda grey: noisy(cv2.GaussianBlur(grey, (0, 0), 2), rng, 1)),
        "Blur 6": ("blurred", lambda grey: noisy(cv2.GaussianBlur(grey, (0, 0), 6), rng, 1)),
        "Shifted 3%": ("moved", knocked),
        "Turned 5°": ("moved", lambda grey: knocked(grey, 0, 5)),
    }


def run(data: Path) -> None:
    rng, quiet, told = np.random.default_rng(0), [], []
    for path in sorted((data / "video").iterdir()):
        frames = read_clip(path)
        end, still = frames[-1][0], frames[len(frames) // 2][1]
        harmless = (
            lambda seconds, grey: grey,
            lambda seconds, grey, end=end: noisy(grey * 12 ** (-seconds / end), rng),
            lambda seconds, grey: noisy(grey * (1 if seconds < ONSET else 0.25), rng),
            lambda seconds, grey, still=still: noisy(still, rng),
        )
        alarms = [[state for _, state in states(frames, spoil) if state != "good"] for spoil in harmless]
        quiet.append(
            [path.name, len(frames), *(f"{len(found)} {found[0]}" if found else 0 for found in alarms)]
        )
        if end < ONSET + SPELL:
            continue
        told.append([path.name])
        spell = [frame for frame in frames if frame[0] < ONSET + SPELL]
        for wanted, spoil in faults(frames, rng).values():
            found = states(
                spell, lambda seconds, grey, spoil=spoil: spoil(grey) if seconds >= ONSET else grey
            )
            seconds, state = next((pair for pair in found if pair[1] != "good"), (None, "never"))
            told[-1].append(
                state if seconds is None else f"{seconds - ONSET:.1f}" + f" {state}" * (state != wanted)
            )
    header = ["Clip", "Frames", "As it is", "Dusk to a twelfth", "Lamp to a quarter", "One frame, with noise"]
    print_table("Frames that are not `good` (target: none)", header, quiet)
    print_table("Seconds until a fault is told (target: 3)", ["Clip", *faults([(ONSET, still)], rng)], told)


if __name__ == "__main__":
    run(Path(sys.argv[1]))
