"""A small member of each of a spread of timm's and torchvision's families."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torchvision import models
from torchvision.models import convnext, efficientnet, mobilenetv3, regnet, swin_transformer

from architectures_shrink import IMAGE_SIZE

CLASSES = 10

_FLAT = {"img_size": IMAGE_SIZE, "embed_dim": 48, "depth": 2, "num_heads": 4}
_DEPTHS, _WIDTHS, _HEADS = (1, 2, 1, 1), (32, 32, 64, 64), (2, 2, 4, 4)
_SWIN = {"img_size": IMAGE_SIZE, "embed_dim": 16, "depths": _DEPTHS, "num_heads": _HEADS}

TIMM: dict[str, dict[str, Any]] = {
    "beit_base_patch16_224": _FLAT,
    "cait_xxs24_224": _FLAT,
    "coatnet_pico_rw_224": {"img_size": IMAGE_SIZE, "depths": _DEPTHS, "embed_dim": _WIDTHS},
    "cs3darknet_focus_s": {},
    "convnextv2_atto": {"depths": _DEPTHS, "dims": _WIDTHS},
    "davit_tiny": {"depths": (1, 1, 1, 1), "embed_dims": _WIDTHS, "num_heads": _HEADS},
    "deit_tiny_distilled_patch16_224": _FLAT,
    "edgenext_xx_small": {"depths": (1, 2, 2, 2)},
    "efficientvit_b0": {"depths": (1, 1, 1, 1, 1), "head_widths": (64, 64)},
    "eva02_tiny_patch14_224": {**_FLAT, "patch_size": 16},
    "fastvit_t8": {"layers": (1, 1, 1, 1), "embed_dims": (16, 32, 64, 128)},
    "ghostnet_050": {},
    "mixer_s32_224": {"img_size": IMAGE_SIZE, "mlp_ratio": (0.125, 0.125)},
    "mobilevit_xxs": {},
    "repvit_m0_9": {"depth": _DEPTHS, "embed_dim": _WIDTHS},
    "pvt_v2_b0": {"depths": _DEPTHS},
    "res2net50_26w_4s": {"layers": (1, 2, 1, 1), "channels": _WIDTHS},
    "resnest14d": {"channels": _WIDTHS},
    "swinv2_tiny_window8_256": {**_SWIN, "window_size": 4},
    "test_byobnet": {},
    "test_efficientnet_evos": {},
    "test_mambaout": {},
    "test_nfnet": {},
    "test_resnet": {},
    "test_vit3": {"img_size": IMAGE_SIZE, "depth": 2},
    "xcit_nano_12_p16_224": _FLAT,
}


def _vgg(num_classes: int) -> nn.Module:
    features = models.vgg.make_layers([16, "M", 32, 32, "M", 8, "M"], batch_norm=True)
    model: nn.Module = models.VGG(features, num_classes, init_weights=False)
    # VGG's own classifier has 120 million weights at any width.
    model.classifier = nn.Sequential(
        nn.Linear(8 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, num_classes)
    )
    return model


_inverted = partial(mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1.0)
_swin = partial(models.SwinTransformer, [4, 4], 16, [2, 2], [2, 4], [4, 4])

TORCHVISION: dict[str, Callable[..., nn.Module]] = {
    "convnext": partial(
        models.ConvNeXt, [convnext.CNBlockConfig(16, 32, 1), convnext.CNBlockConfig(32, None, 2)]
    ),
    "densenet": partial(models.DenseNet, 8, (2, 3, 2), 16),
    "efficientnet": partial(
        models.EfficientNet,
        [
            efficientnet.FusedMBConvConfig(2, 3, 2, 16, 24, 2),
            efficientnet.MBConvConfig(4, 5, 2, 24, 32, 2),
        ],
        0.2,
    ),
    "googlenet": partial(models.GoogLeNet, init_weights=False),
    "maxvit": partial(models.MaxVit, (IMAGE_SIZE, IMAGE_SIZE), 16, 4, [16, 32], [1, 1], 8, 0.2),
    "mnasnet": partial(models.MNASNet, 0.25),
    "mobilenet_v2": partial(
        models.MobileNetV2, inverted_residual_setting=[[1, 16, 1, 1], [4, 24, 2, 2], [4, 32, 2, 2]]
    ),
    "mobilenet_v3": partial(
        models.MobileNetV3,
        [
            _inverted(16, 3, 16, 16, True, "RE", 2),
            _inverted(16, 5, 48, 24, True, "HS", 2),
            _inverted(24, 3, 48, 24, False, "HS", 1),
        ],
        64,
    ),
    "regnet": partial(
        models.RegNet, regnet.BlockParams([1, 2], [16, 32], [8, 8], [1, 1], [2, 2], 0.25)
    ),
    "resnet": partial(models.ResNet, models.resnet.BasicBlock, [1, 1, 1, 1]),
    "resnext": partial(
        models.ResNet, models.resnet.Bottleneck, [1, 1, 1, 1], groups=4, width_per_group=4
    ),
    "shufflenet_v2": partial(models.ShuffleNetV2, [2, 2, 1], [16, 32, 48, 64, 96]),
    "squeezenet": models.squeezenet1_1,
    "swin": _swin,
    "swin_v2": partial(
        _swin,
        block=swin_transformer.SwinTransformerBlockV2,
        downsample_layer=swin_transformer.PatchMergingV2,
    ),
    "vgg": _vgg,
    "vit": partial(models.VisionTransformer, IMAGE_SIZE, 16, 2, 4, 48, 96),
}
