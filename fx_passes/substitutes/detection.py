"""torchvision's steps after a detector's network, which branch on how many boxes there are."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unclone.fx_passes.stand_ins import suppression, table

Original = Callable[..., Any]
# Up to so many boxes, `batched_nms` moves the classes apart. Beyond, it takes them one by one.
_MOST_MOVED = 1000


def nms(original: Original, boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The original tells export that it keeps at least two, so a test for none would be dropped."""
    if not table.is_left_to_us("nms"):
        return original(boxes, scores, iou_threshold)
    return suppression.operator()(boxes, scores, iou_threshold, None, None)


def batched_nms(
    original: Original, boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float
) -> Tensor:
    """Its two ways round differently, so this one chooses between them as the original does."""
    if not table.is_left_to_us("nms"):
        return original(boxes, scores, idxs, iou_threshold)
    are_moved = torch.full((), boxes.shape[0]) <= _MOST_MOVED
    largest = torch.constant_pad_nd(boxes.flatten(), [0, 1], -torch.inf).max()
    moved = boxes + (idxs.to(boxes) * (largest + 1))[:, None]
    groups = idxs.masked_fill(are_moved, 0)
    return suppression.operator()(
        moved.where(are_moved, boxes), scores, iou_threshold, groups, None
    )


def decode(_: Original, coder: Any, rel_codes: Tensor, boxes: list[Tensor]) -> Tensor:
    """Without boxes, the original's result has one dimension less."""
    joined = torch.cat(boxes)
    codes = rel_codes.flatten(1)
    return coder.decode_single(codes, joined).unflatten(1, (codes.shape[1] // 4, 4))


def multiscale_roi_align(
    _: Original,
    x_filtered: list[Tensor],
    boxes: list[Tensor],
    output_size: list[int],
    sampling_ratio: int,
    scales: list[float],
    mapper: Any,
) -> Tensor:
    """The original takes `len` of the regions, which must give a plain integer."""
    align = sys.modules["torchvision.ops"].roi_align
    numbered = [torch.constant_pad_nd(own, [1, 0], image) for image, own in enumerate(boxes)]
    regions = torch.cat(numbered)
    if len(x_filtered) == 1:
        return align(x_filtered[0], regions, output_size, scales[0], sampling_ratio)
    levels = mapper(boxes)
    result = x_filtered[0].new_zeros(regions.shape[0], x_filtered[0].shape[1], *output_size)
    for level, (features, scale) in enumerate(zip(x_filtered, scales, strict=True)):
        (own,) = torch.where(levels == level)
        pooled = align(features, regions[own], output_size, scale, sampling_ratio)
        result = result.index_put((own,), pooled)
    return result


def ssd_detections(
    _: Original,
    model: Any,
    head_outputs: dict[str, Tensor],
    image_anchors: list[Tensor],
    image_shapes: list[tuple[int, int]],
) -> list[dict[str, Tensor]]:
    """All classes at once. The original has a size that depends on data for each of them."""
    ops, detections = sys.modules["torchvision.ops"], []
    shares = head_outputs["cls_logits"].softmax(-1)
    images = zip(head_outputs["bbox_regression"], shares, image_anchors, image_shapes, strict=True)
    for codes, by_anchor, anchors, shape in images:
        boxes = ops.clip_boxes_to_image(model.box_coder.decode_single(codes, anchors), shape)
        by_class = by_anchor[:, 1:].T
        most = min(model.topk_candidates, by_class.shape[1])
        # `topk` would take a NaN for the best.
        best, places = by_class.where(by_class > model.score_thresh, -torch.inf).topk(most)
        (passed,) = torch.where(best.flatten() > model.score_thresh)
        scores, labels = best.flatten()[passed], passed // most + 1
        boxes = boxes[places.flatten()[passed]]
        kept = ops.batched_nms(boxes, scores, labels, model.nms_thresh)[: model.detections_per_img]
        detections.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
    return detections
