"""torchvision's detectors on a backbone of two layers, and a VITS of a few channels."""

import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, ssd


class _Pyramid(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 3, 8, 1), nn.Conv2d(8, 8, 3, 2, 1)

    def forward(self, x):
        return {"0": (fine := self.fine(x)), "1": self.coarse(fine.relu())}


def detector(name):
    """Its scores differ clearly, and it finds nothing in an image of the mean colour."""
    torch.manual_seed(0)
    anchors = anchor_utils.AnchorGenerator(((16,), (300,)), ((0.5, 1.0),) * 2)
    if name == "ssdlite":
        boxes, head = anchor_utils.DefaultBoxGenerator([[2]] * 2), ssd.SSDHead([8, 8], [4, 4], 3)
        limits = {"topk_candidates": 30, "detections_per_img": 25, "score_thresh": 0.6}
        model = ssd.SSD(_Pyramid(), boxes, (64, 64), 3, head=head, **limits)
    elif name == "retinanet":
        limits = {"topk_candidates": 50, "detections_per_img": 20, "score_thresh": 0.02}
        model = detection.RetinaNet(_Pyramid(), 3, 64, 96, anchor_generator=anchors, **limits)
    else:
        pool = ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=40)
        limits = {"rpn_post_nms_top_n_test": 30, "box_detections_per_img": 10}
        limits["box_score_thresh"] = 0.4
        parts = {"rpn_anchor_generator": anchors, "box_roi_pool": pool}
        model = detection.FasterRCNN(_Pyramid(), 3, 64, 96, **parts, **limits)
    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            nn.init.kaiming_normal_(layer.weight, a=1 if name == "ssdlite" else 0)
            # RetinaNet's last bias holds its scores down.
            layer.bias.data.masked_fill_(layer.bias > -4, 0)
    return model.eval().requires_grad_(False)


def vits(**settings):
    import transformers

    torch.manual_seed(0)
    widths = "hidden_size ffn_dim upsample_initial_channel duration_predictor_filter_channels"
    depths = """num_hidden_layers prior_encoder_num_flows prior_encoder_num_wavenet_layers
        depth_separable_num_layers posterior_encoder_num_wavenet_layers"""
    config = transformers.VitsConfig(
        **dict.fromkeys(widths.split(), 16) | dict.fromkeys(depths.split(), 1),
        flow_size=8,
        spectrogram_bins=9,
        upsample_rates=[4],
        upsample_kernel_sizes=[8],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[3]],
        duration_predictor_num_flows=2,
        **settings,
    )
    return transformers.VitsModel(config).eval().requires_grad_(False)
