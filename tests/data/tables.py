"""Tables for the images of the `root` fixture, and other small studies."""

from PIL import Image


def table(header, *cells):
    return "\n".join([header, *(f"scans/{n}.png,{cell}" for n, cell in enumerate(cells))])


def numbers(split):
    return set(split.images[:, 0, 0, 0].tolist())


def write_patients(root, count):
    """Two studies each, of two views."""
    for number in range(4 * count):
        folder = root / f"files/p{1000 + number // 4}/s{5000 + number // 2}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(folder / f"view{number % 2}.png")
    return [path.relative_to(root).as_posix() for path in sorted(root.rglob("*.png"))]
