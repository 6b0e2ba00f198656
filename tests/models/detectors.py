"""Export torchvision's detectors, with seeded weights, as FOLDER/NAME.onnx.

It needs torch, torchvision and onnx:
    python -m tests.models.detectors FOLDER
"""

import sys
from pathlib import Path

import torch
from torchvision.models import detection

DETECTORS = {
    "ssdlite": (detection.ssdlite320_mobilenet_v3_large, {}),
    "faster-rcnn": (
        detection.fasterrcnn_resnet50_fpn,
        {"min_size": 320, "max_size": 640, "box_score_thresh": 0.02},
    ),
}


def seeded(make, options, images):
    """Its BatchNorms take their statistics from `images`, so that activations have a trained model's size."""
    torch.manual_seed(0)
    model = make(weights=None, weights_backbone=None, **options).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1
            torch.nn.init.uniform_(layer.bias, 1, 2)
    model(images)
    return model.eval()


def main(folder):
    images = torch.rand(4, 3, 300, 400, generator=torch.Generator().manual_seed(0))
    outputs = ["boxes", "first", "second"]  # the two models give their labels and scores in different orders
    axes = {"image": {1: "height", 2: "width"}} | {name: {0: "found"} for name in outputs}
    for name, (make, options) in DETECTORS.items():
        with torch.no_grad():
            torch.onnx.export(
                seeded(make, options, list(images)),
                ([images[0]],),
                folder / f"{name}.onnx",
                input_names=["image"],
                output_names=outputs,
                dynamic_axes=axes,
                opset_version=17,
                dynamo=False,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
