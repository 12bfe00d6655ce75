"""Score facebook/detr-resnet-50 on COCO val twice: through shardforge, and through the model's own processor.

pip install transformers timm
python scripts/evaluate_detr.py /data/coco
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import shardforge

MODEL = "facebook/detr-resnet-50"
RECIPE = Path(__file__).parents[1] / "recipes" / "coco-hf-detr.yaml"


def box_ap(truth: COCO, results: list[dict]) -> float:
    with contextlib.redirect_stdout(None):
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


def through_shardforge(model, processor, root: Path) -> float:
    with tempfile.TemporaryDirectory() as output:
        url = shardforge.build(RECIPE, root=root, output=output, split="val")["val"].url
        loader, results = shardforge.loader(url, device=model.device), []
        # This model's labels are COCO's category ids, some of which no category has.
        category_ids = [each if each in loader.category_ids else None for each in range(model.config.num_labels)]
        for batch in loader:
            outputs = model(pixel_values=batch["pixel_values"], pixel_mask=batch["pixel_mask"])
            sizes = [origin["size"] for origin in batch["origin"]]
            predictions = processor.post_process_object_detection(outputs, threshold=0, target_sizes=sizes)
            results += shardforge.coco_results(batch, predictions, category_ids)
        return box_ap(loader.coco_ground_truth(), results)


def through_its_processor(model, processor, root: Path) -> float:
    with contextlib.redirect_stdout(None):
        truth, results = COCO(root / "annotations/instances_val2017.json"), []
    truth.dataset.setdefault("info", {})
    for image_id, record in truth.imgs.items():
        image = Image.open(root / "val2017" / record["file_name"]).convert("RGB")
        outputs = model(**processor(image, return_tensors="pt").to(model.device))
        (found,) = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[image.size[::-1]])
        for (x1, y1, x2, y2), label, score in zip(*(found[name].tolist() for name in ("boxes", "labels", "scores"))):
            results.append(
                {"image_id": image_id, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            )
    return box_ap(truth, results)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="holds val2017/ and annotations/")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    model = AutoModelForObjectDetection.from_pretrained(MODEL).to(arguments.device).eval()
    processor = AutoImageProcessor.from_pretrained(MODEL)
    for score in (through_shardforge, through_its_processor):
        print(f"box AP {score.__name__.replace('_', ' ')}: {score(model, processor, arguments.root):.2f}", flush=True)


if __name__ == "__main__":
    main()
