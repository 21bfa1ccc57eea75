import argparse
import json
import os
import re
from functools import partial, reduce
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import _convert_openai_clip

from cdcls import InputError
from cdcls.model import ClsViT, load_backbone, load_model
from cdcls.model.backbone import Architecture
from cdcls.settings import DEFAULT_BACKBONE, BackboneSettings
from tests.toys import cli, timm_vit, write_backbone

IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def features(model, images=IMAGES, **options):
    return load_model(model, **options).model(images.shape[-1])(images)


@pytest.mark.parametrize(
    "name",
    [
        "vit_tiny_patch16_224",
        "vit_small_patch14_reg4_dinov2",
        "vit_giant_patch14_dinov2",
        "deit3_small_patch16_224",
        "vit_base_patch32_clip_quickgelu_224",
    ],
)
def test_block_one_with_the_pretrained_token_is_stock_timm(tmp_path, name):
    width = {"embed_dim": 48}
    torch.testing.assert_close(
        features(write_backbone(tmp_path / "vit", name, **width)), timm_vit(name, **width)[0](IMAGES)
    )


@pytest.mark.parametrize("block", [2, 3])
def test_earlier_blocks_see_no_cls_token(toys, block):
    vit = timm_vit()[0]
    x = vit.blocks[: block - 1](vit.patch_embed(IMAGES) + vit.pos_embed[:, 1:])
    x = torch.cat([(vit.cls_token + vit.pos_embed[:, :1]).expand(3, -1, -1), x], dim=1)
    expected = vit.norm(vit.blocks[block - 1 :](x))[:, 0]
    torch.testing.assert_close(ClsViT(load_model(toys.backbone).backbone, 16, block)(IMAGES), expected)


@pytest.mark.parametrize(
    ("family", "options", "size"),
    [
        ("ViT", {"intermediate_size": 40}, 16),
        ("ViTMAE", {"intermediate_size": 40, "mask_ratio": 0.0}, 16),
        ("Dinov2", {}, 24),
        ("Dinov2", {"use_swiglu_ffn": True}, 16),
        ("Dinov2WithRegisters", {}, 16),
        ("Dinov2WithRegisters", {}, 8),
    ],
)
def test_transformers_models_give_transformers_features(tmp_path, family, options, size):
    import transformers

    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    torch.manual_seed(0)
    theirs = getattr(transformers, f"{family}Model")(
        getattr(transformers, f"{family}Config")(**shape, **options)
    ).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(features(tmp_path, images), theirs(images).last_hidden_state[:, 0], atol=2e-5, rtol=0)


def test_registers_are_resampled_as_timm_does_but_a_stored_model_keeps_its_way(tmp_path):
    folder = write_backbone(tmp_path / "vit", name := "vit_small_patch14_reg4_dinov2")
    theirs, images = timm_vit(name)[0], IMAGES[..., :8, :8]
    theirs.set_input_size(img_size=(8, 8))
    torch.testing.assert_close(features(folder, images), theirs(images))

    before = load_model(folder).backbone.architecture.model_dump(exclude={"antialias"})  # as earlier releases stored it
    resumed = load_model(folder, stored=Architecture.parse(before))
    assert "antialias" not in resumed.backbone.architecture.model_dump(exclude_defaults=True)  # of which its digest is
    plain = resample_abs_pos_embed(timm_vit(name)[0].pos_embed, [2, 2], num_prefix_tokens=0, antialias=False)
    theirs.pos_embed = torch.nn.Parameter(plain)
    torch.testing.assert_close(resumed.model(8)(images), theirs(images))


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
def test_clip_gives_its_features_in_every_form(tmp_path, activation):
    from transformers import CLIPConfig, CLIPModel

    tower = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    vision = tower | {"image_size": 16, "patch_size": 4, "hidden_act": activation}
    torch.manual_seed(0)
    clip = CLIPModel(CLIPConfig(text_config=tower, vision_config=vision)).eval()
    for parameter in clip.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    clip.save_pretrained(tmp_path / "both")
    clip.vision_model.save_pretrained(tmp_path / "vision")
    for form in ("both", "vision"):
        torch.testing.assert_close(
            features(tmp_path / form), clip.vision_model(IMAGES).pooler_output, atol=2e-5, rtol=0
        )

    # OpenCLIP's names, by the inverse of timm's own conversion.
    backbone = load_model(tmp_path / "both").backbone
    names = {"patch_embed.proj": "conv1", "pos_embed": "positional_embedding", "cls_token": "class_embedding"}
    names |= {"blocks.": "transformer.resblocks.", "norm_pre": "ln_pre", "norm.": "ln_post.", "norm": "ln_"}
    names |= {"qkv.": "in_proj_", "attn.proj": "attn.out_proj", "fc1": "c_fc", "fc2": "c_proj"}
    state = {"visual.proj": torch.ones(16, 8), "positional_embedding": torch.ones(7, 16), "logit_scale": torch.ones(())}
    for key, tensor in backbone.tensors.items():
        state["visual." + reduce(lambda key, swap: key.replace(*swap), names.items(), key)] = tensor.squeeze()
    assert backbone.tensors.keys() < _convert_openai_clip(state, None).keys()
    (folder := tmp_path / "open").mkdir()
    torch.save(state, folder / "open_clip_pytorch_model.bin")
    model = {"vision_cfg": {"layers": 2, "width": 16, "head_width": 8, "patch_size": 4}}
    config = {"model_cfg": model | {"quick_gelu": activation == "quick_gelu"}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    assert load_model(folder).backbone.digest == backbone.digest
    assert backbone.architecture.mean == pytest.approx((0.481, 0.458, 0.408), abs=1e-3)


@pytest.mark.slow
def test_the_published_dinov2_gives_transformers_features():
    from transformers import Dinov2Model

    images = torch.randn(2, 3, 112, 112)
    try:
        ours = features("facebook/dinov2-small", images)
    except InputError:
        pytest.skip("the model hub is out of reach")
    theirs = Dinov2Model.from_pretrained("facebook/dinov2-small", local_files_only=True)(images).pooler_output
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_default_backbone_gives_timms_features():
    images = torch.randn(2, 3, 224, 224)
    try:
        ours = features(DEFAULT_BACKBONE, images)
    except InputError:
        pytest.skip("the model hub is out of reach")
    theirs = timm.create_model(DEFAULT_BACKBONE, pretrained=True, num_classes=0)(images)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {
            "state_dict": prefixed("module.", state | {"head.weight": torch.ones(2), "masked_embed": torch.ones(1)})
        },
        lambda state: {"student": prefixed("module.backbone.", state) | {"module.head.mlp.0.weight": torch.ones(2)}},
        lambda state: {
            "student": {key: value + 1 for key, value in state.items()},
            "teacher": prefixed("backbone.", state),
            "args": argparse.Namespace(arch="vit_small"),
            "epoch": 800,
        },
        lambda state: {"model_state_dict": state, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
        lambda state: [{"run": {"net": prefixed("my.own.trunk._orig_mod.", state)}}, 3],
        lambda state: prefixed("momentum_encoder.", {k: v + 1 for k, v in state.items()}) | prefixed("base.", state),
        lambda state: {"model_ema": {key: value + 1 for key, value in state.items()}, "weights": state},
        lambda state: state | dict.fromkeys(["mask_token", "decoder_pos_embed", "decoder.0.bias"], torch.ones(1)),
        lambda state: {re.sub(r"^norm", "fc_norm", key): value for key, value in state.items()},
        lambda state: {re.sub(r"^blocks", "blocks.3", key): value for key, value in state.items()},
    ],
)
def test_checkpoints_load_however_they_are_wrapped(tmp_path, wrap):
    vit = timm_vit(embed_dim=192, num_heads=3, depth=1)[0]
    torch.save(wrap(vit.state_dict()), tmp_path / "weights.pth")
    torch.testing.assert_close(features(tmp_path / "weights.pth"), vit(IMAGES))
    as_weights = load_backbone(BackboneSettings(weights=str(tmp_path / "weights.pth")))
    assert as_weights.digest == load_model(tmp_path / "weights.pth").backbone.digest


def test_torchvisions_vit_gives_its_features(tmp_path):
    from torchvision.models import VisionTransformer

    theirs = VisionTransformer(16, 4, 1, 3, 192, 64).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    torch.save(theirs.state_dict(), tmp_path / "vit.pth")
    theirs.heads = torch.nn.Identity()
    torch.testing.assert_close(features(tmp_path / "vit.pth"), theirs(IMAGES), atol=1e-4, rtol=0)


def test_loading_says_what_was_taken_dropped_and_assumed(tmp_path, toys):
    state = timm_vit(embed_dim=192, num_heads=3, depth=1)[0].state_dict()
    teacher = prefixed("backbone.", state) | {"head.weight": torch.ones(2)}
    torch.save({"student": state, "teacher": teacher}, path := tmp_path / "dino.pth")
    evaluate = ["evaluate", path, "--data", toys.near, "--queries", 3, "--episodes", 5]
    said = cli(*evaluate).err
    assert re.search(r"18 tensors from teacher\.backbone.*left out head.*passed over.*student", said)
    assert "3 heads" in said
    assert "does not fit its architecture" in cli(*evaluate, "--backbone", DEFAULT_BACKBONE, status=2).err


def test_a_file_that_could_be_several_models_needs_its_name(tmp_path):
    def saved(name, content):
        torch.save(content, tmp_path / name)
        return tmp_path / name

    state = timm_vit(img_size=32, patch_size=16, embed_dim=192, num_heads=3, depth=12)[0].state_dict()
    bare = saved("weights.pth", state)
    with pytest.raises(InputError, match=r"several models.*--backbone"):
        load_model(bare)
    augreg = load_model(bare, architecture="vit_tiny_patch16_224.augreg_in21k").backbone
    assert augreg.architecture.mean == (0.5, 0.5, 0.5)
    assert load_backbone(BackboneSettings(weights=str(bare)), stored=augreg.architecture).digest == augreg.digest
    for known in (saved("dino_pretrain.pth", state), saved("last.pth", {"teacher": state})):
        assert load_model(known).backbone.architecture.mean == (0.485, 0.456, 0.406)

    clip = timm_vit("vit_base_patch32_clip_224", embed_dim=192, num_heads=3, depth=1)[0].state_dict()
    with pytest.raises(InputError, match="several models"):
        load_model(saved("dino_and_clip.pth", clip))
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(InputError, match="Google's ViTs and DINO differ"):
        load_model(saved("pytorch_model.bin", state))


def test_a_studys_weights_are_the_default_backbones_unless_they_look_like_another(tmp_path):
    shapes = Architecture.of_timm(DEFAULT_BACKBONE).skeleton(224).state_dict()
    state = {key: torch.ones(()).expand(each.shape) for key, each in shapes.items()}
    settings = BackboneSettings(weights=str(tmp_path / "weights.pth"))
    torch.save(state, settings.weights)
    assert load_backbone(settings).architecture == Architecture.of_timm(DEFAULT_BACKBONE)
    for change in ({"head.weight": torch.ones(9, 384)}, {"pos_embed": torch.zeros(1, 197, 384)}):  # AugReg; MoCo v3
        torch.save(state | change, settings.weights)
        with pytest.raises(InputError, match="several models"):
            load_backbone(settings)


def test_a_normalisation_is_never_assumed_in_silence(tmp_path, toys, monkeypatch):
    config = {"model_type": "vit", "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    folder = write_backbone(tmp_path / "vit")
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 64, "patch_size": 4}))
    evaluate = ["evaluate", folder, "--data", toys.near, "--queries", 3, "--episodes", 5]
    assert "Assumed the mean (0.485, 0.456, 0.406)" in cli(*evaluate).err

    def in_the_cache(repository, name):
        return str(folder / name) if (folder / name).exists() else None

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", in_the_cache)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"its preprocessor_config\.json could not be downloaded"):
        load_model("somebody/vit")
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    assert load_model("somebody/vit").backbone.architecture.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("name", ["somebody/gated", "vit_tiny_patch16_224.augreg_in21k"])
def test_a_gated_model_is_called_gated(tmp_path, monkeypatch, name):
    class GatedHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{hub.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr("huggingface_hub.hf_hub_download", partial(huggingface_hub.hf_hub_download, **local))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        with pytest.raises(InputError, match=rf"{name} is a gated model.*hf auth login"):
            load_model(name)
        hub.shutdown()


def test_vit_b_is_recognised_by_its_shapes(tmp_path):
    vit = timm_vit("vit_base_patch16_224", embed_dim=768, num_heads=12, depth=1)[0]
    save_file(vit.state_dict(), tmp_path / "b.safetensors")
    torch.testing.assert_close(features(tmp_path / "b.safetensors"), vit(IMAGES), atol=1e-4, rtol=0)


def test_the_authors_checkpoint_gets_a_seeded_token_and_a_notice(tmp_path, toys):
    state = timm_vit(embed_dim=384, num_heads=6, depth=1)[0].state_dict() | {"domain_token": torch.ones(1, 64, 384)}
    del state["cls_token"]
    path = tmp_path / "best_model.tar"
    torch.save({"epoch": 3, "state": prefixed("feature.", state) | {"classifier.weight": torch.ones(64, 384)}}, path)
    assert torch.equal(features(path, seed=1), features(path, seed=1))
    assert not torch.equal(features(path, seed=1), features(path, seed=2))
    assert (
        "does not store its CLS token"
        in cli("evaluate", path, "--data", toys.near, "--queries", 3, "--episodes", 5).err
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("blocks.1.mlp.fc1.bias"), "missing: blocks.1.mlp.fc1.bias"),
        (lambda state: state.update(stray=torch.ones(1)), "unexpected: stray"),
        (lambda state: state.update({"norm.bias": torch.ones(3)}), "wrong shape: norm.bias"),
        (lambda state: state["norm.bias"].fill_(torch.nan), "not finite: norm.bias"),
        (lambda state: state.pop("cls_token"), "has no CLS token"),
        (lambda state: state.update(dist_token=torch.ones(1)), r"distillation token.*\(dist_token\)"),
        (lambda state: state.update({"rope_embed.periods": torch.ones(1)}), "rotary positions, as DINOv3"),
        (lambda state: state.pop("patch_embed.proj.weight"), "holds no ViT"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, change, message):
    folder = write_backbone(tmp_path / "vit")
    state = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(state)
    save_file(state, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        load_model(folder)


def test_weights_in_shards_are_read_whole(tmp_path):
    folder = write_backbone(tmp_path / "vit")
    whole, tensors = load_model(folder).backbone.digest, load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {key: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, key in enumerate(tensors)}
    for name in set(places.values()):
        save_file({key: tensors[key] for key in places if places[key] == name}, folder / name)
    with pytest.raises(InputError, match="only a part"):
        load_model(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert load_model(folder).backbone.digest == whole


def test_a_pickle_that_would_run_code_does_not(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, tmp_path / "evil.pth")
    with pytest.raises(InputError, match=r"evil\.pth"):
        load_model(tmp_path / "evil.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18", "resnet18 has no CLS token"),
        ("vit_base_patch16_siglip_224", "siglip_224 has no CLS token"),
        ("vit_small_patch16_dinov3", "rotary positions"),
        ("vit_smal_patch16_224.dino", "Did you mean 'vit_small_patch16_224.dino'"),
        ("./nowhere.pth", "does not exist"),
        ("nobody/no-such-model", "backbone.weights"),
    ],
)
def test_unusable_names_are_explained(monkeypatch, name, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=message):
        load_model(name)
