"""Draws the README's chart: `python -m benchmarks.chart results.json docs/speed.png`."""

import json
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from benchmarks.results import OURS

WIDTH, ROW, LEFT, LONGEST_BAR = 1400, 48, 220, 700


def draw(comparisons: list[dict]) -> Image.Image:
    rows = []
    for comparison in comparisons:
        results = [result for result in comparison["results"] if result["rate"]]
        ours = next(result for result in results if result["name"] == OURS)
        peers = [result for result in results if result["name"] != OURS]
        # remote is measured against tfbridge itself.
        if peers and ":" not in comparison["title"] and comparison["title"] != "remote":
            peer = max(peers, key=lambda result: result["rate"])
            rows.append((ours["rate"] / peer["rate"], comparison["title"], peer["label"]))
    rows.sort(reverse=True)
    image = Image.new("RGB", (WIDTH, ROW * (len(rows) + 2) + 20), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(26)
    pen.text((20, 20), "Speed, as a multiple of the fastest peer's", "black", font)
    unit = LONGEST_BAR / rows[0][0]
    for place, (ratio, workload, peer) in enumerate(rows, 1):
        middle, end = ROW * place + 44, LEFT + ratio * unit
        pen.text((LEFT - 16, middle), workload, "black", font, "rm")
        pen.rectangle((LEFT, middle - 18, end, middle + 18), "#2a6fb0")
        pen.text((end + 14, middle), f"{ratio:.2f}x", "black", font, "lm")
        pen.text((end + 110, middle), peer, "#666666", font, "lm")
    bottom = ROW * (len(rows) + 1) + 20
    pen.line((LEFT + unit, ROW + 16, LEFT + unit, bottom), "#e08a00", 3)
    pen.text((LEFT + unit, bottom + 4), "peer = 1", "#b06c00", font, "ma")
    return image


if __name__ == "__main__":
    results, picture = sys.argv[1:]
    draw(json.loads(Path(results).read_text())["comparisons"]).save(picture, optimize=True)
