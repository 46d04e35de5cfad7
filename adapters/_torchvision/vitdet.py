"""ViTDet's backbone: a plain ViT-B with windowed attention, and a feature pyramid built from its last feature map."""

from collections import OrderedDict
from typing import Any

from timm.layers import LayerNorm2d, resample_abs_pos_embed_nhwc
from timm.models.vision_transformer_sam import VisionTransformerSAM
from torch import Tensor, nn
from torch.nn import functional

from sfodkit.adapters.backbones import create_timm_model

WIDTH, DEPTH, HEAD_COUNT, WINDOW_SIZE = 768, 12, 12, 14
BLOCKS_PER_STAGE = 3  # the last block of each stage has global attention
PRETRAINED_MODEL = "vit_base_patch16_224.mae"


class PatchEmbedding(nn.Module):
    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.projection, self.positions = vit.patch_embed.proj, vit.pos_embed

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.projection(pixels)
        return patches + resample_abs_pos_embed_nhwc(self.positions, list(patches.shape[2:])).permute(0, 3, 1, 2)


class Stage(nn.Sequential):
    """Transformer blocks with channels-first inputs and outputs, for the probes. timm's blocks are channels-last."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        return super().forward(feature_maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ViTDetBackbone(nn.Module):
    """ViTDet, built from timm's Segment Anything image encoder, which has the same architecture."""

    def __init__(self, out_channels: int, pretrained: bool) -> None:
        super().__init__()
        starts = range(0, DEPTH, BLOCKS_PER_STAGE)
        attention_options = {
            "window_size": WINDOW_SIZE,
            "global_attn_indexes": [start + BLOCKS_PER_STAGE - 1 for start in starts],
        }
        vit = VisionTransformerSAM(
            embed_dim=WIDTH, depth=DEPTH, num_heads=HEAD_COUNT, use_rel_pos=True, **attention_options
        )
        if pretrained:
            state = create_timm_model(PRETRAINED_MODEL).state_dict()
            grid = state["pos_embed"][:, 1:].unflatten(1, (WINDOW_SIZE, WINDOW_SIZE))
            state["pos_embed"] = resample_abs_pos_embed_nhwc(grid, list(vit.pos_embed.shape[1:3]))
            vit.load_state_dict(state, strict=False)  # the checkpoint has a class token, and no relative positions
        stages = [
            (f"stage{index}", Stage(*vit.blocks[start : start + BLOCKS_PER_STAGE]))
            for index, start in enumerate(starts, 1)
        ]
        self.body = nn.Sequential(OrderedDict([("patches", PatchEmbedding(vit)), *stages]))
        resamplers: tuple[tuple[list[nn.Module], int], ...] = (
            ([_build_upsampling(WIDTH), LayerNorm2d(WIDTH // 2), nn.GELU(), _build_upsampling(WIDTH // 2)], WIDTH // 4),
            ([_build_upsampling(WIDTH)], WIDTH // 2),
            ([], WIDTH),
            ([nn.MaxPool2d(2)], WIDTH),
        )
        self.levels = nn.ModuleList(
            nn.Sequential(
                *layers, *_build_conv_norm(width, out_channels, 1), *_build_conv_norm(out_channels, out_channels, 3)
            )
            for layers, width in resamplers
        )
        self.out_channels = out_channels

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        features = self.body(pixels)
        feature_maps = {str(index): level(features) for index, level in enumerate(self.levels)}
        return feature_maps | {"pool": functional.max_pool2d(feature_maps["3"], 1, 2)}


def _build_upsampling(width: int) -> nn.Module:
    return nn.ConvTranspose2d(width, width // 2, 2, 2)


def _build_conv_norm(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
        LayerNorm2d(out_channels),
    ]
