from tests.support import need


def average_precision(truth, results, kind="bbox"):
    evaluation = need("pycocotools.cocoeval").COCOeval(truth, truth.loadRes(results), kind)
    evaluation.params.catIds = sorted({item["category_id"] for item in truth.anns.values()})
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def detections(image_id, boxes, labels):
    return [
        {"image_id": int(image_id), "bbox": list(map(float, box)), "category_id": int(label), "score": 1.0}
        for box, label in zip(boxes, labels, strict=True)
    ]
