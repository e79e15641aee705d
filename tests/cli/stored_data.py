"""The data of the runs in runs-of-5ea1a3d.tar.xz, full of what later releases read otherwise.

Each function writes a data set into the working folder, and returns the flags that it was trained
with. Changing one would orphan its run.
"""

import struct
from pathlib import Path

import numpy as np
from PIL import Image


def pixels(index, shape=(8, 12), top=200, dtype="u1"):
    ramp = np.arange(np.prod(shape)).reshape(shape)
    return ((ramp * (3 + index % 7) + index * 11) % top + index % 2 * 50).astype(dtype)


def save(path, values, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, **options)


def folders():
    """Patients in two splits, copies, a mask, a stack, a transparent image and a large JPEG."""
    for n in range(40):
        split = "test" if n >= 32 else "train"
        save(f"data/{split}/{'ab'[n % 2]}/patient{n % 5}_{n}.png", pixels(n))
    for n in (0, 2, 4, 32):
        save(f"data/train/a/copy{n}.png", pixels(n))
    save("data/train/a/copy0_mask.png", pixels(41))
    save("data/train/b/stack.tif", pixels(43), append_images=[Image.fromarray(pixels(44))])
    save("data/train/b/icon.png", np.dstack([pixels(45) * 0 + 255, pixels(45)]))
    save("data/train/b/large.jpg", pixels(47, (80, 80)))
    return "--data data"


def classes():
    """Sorted numbers, a class that means unknown, and columns of patients and splits unused."""
    rows = ["file,patient_id,is_test,label"]
    for n in range(40):
        save(f"data/{n}.png", pixels(n, top=4000, dtype="u2") * (1 + 9 * (n == 6)))
        rows.append(f"{n}.png,{n // 4},{int(n > 30)},{('2.0', '-1', '0', '1')[n % 4]}")
    Path("data/labels.csv").write_text("\n".join(rows))
    return "--data data/labels.csv"


def findings():
    """Groups, a second table, blanks, repeated rows, and a split column learnt as a finding."""
    rows = ["file,who,Mass,Edema,test"]
    for n in range(48):
        save(f"data/{n}.png", pixels(n))
        rows.append(f"{n}.png,0{n // 3},{n % 2},{('', '', '1', '0', '-1')[n % 5]},{n // 2 % 2}")
    Path("data/labels.csv").write_text("\n".join([*rows[:41], "2.png,00,1,,1"]))
    Path("data/test.csv").write_text("\n".join([rows[0], *rows[39:]]))
    return "--data data/labels.csv --test_data data/test.csv --group_column who"


def streamed():
    """Folds, patients by a pattern, and a row whose class differs from the image's other row."""
    rows = ["file,label", "v0/0.png,dog;cat"]
    for n in range(40):
        save(f"data/v{n // 2}/{n}.png", pixels(n, (70, 80)))
        rows.append(f"v{n // 2}/{n}.png,{('dog', 'cat')[n % 2]}")
    Path("data/labels.csv").write_text("\n".join(rows))
    return r"--data data/labels.csv --group_pattern v\d+ --folds 4 --fold 1 --workers 0"


def arrays():
    """MNIST's file names, which were taken for Fashion-MNIST's."""
    Path("data").mkdir()
    for split, count in (("train", 40), ("t10k", 10)):
        images = b"".join(pixels(n + count, (28, 28)).tobytes() for n in range(count))
        labels = bytes(n % 10 for n in range(count))
        header = struct.pack(">4I", 0x803, count, 28, 28)
        Path(f"data/{split}-images-idx3-ubyte").write_bytes(header + images)
        Path(f"data/{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, count) + labels
        )
    return "--data data"


KINDS = {write.__name__: write for write in (folders, classes, findings, streamed, arrays)}
