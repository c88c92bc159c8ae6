"""`fuse_` under `generate`, with each kind of cache."""

import copy
import io
import pickle

import pytest
import torch
import transformers

from fused_models import FAMILIES, TOKENS, adapted, assert_close, assert_fused, base, pair
from quaver.hf import fuse_, fusion_report
from quaver.hf._fusing.sequences import read_mask

LEFT = torch.arange(6) >= torch.tensor([[0], [4], [1]])


def generated(model, prompts=TOKENS[:, :6], mask=LEFT, **options):
    output = model.generate(
        prompts.to(model.device),
        attention_mask=mask.long().to(model.device),
        disable_compile=not hasattr(model, "_is_fused"),
        max_new_tokens=8,
        min_new_tokens=8,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return output.sequences, torch.stack(output.logits)


def cache_of(output):
    return next((key, each) for key, each in output.items() if isinstance(each, transformers.Cache))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_cache_gives_the_ordinary_logits(family, device):
    fused, ordinary = pair(adapted(base(family)), device)
    for options in [
        {},
        dict(cache_implementation="static"),
        dict(use_cache=False),
        dict(num_beams=2),
        dict(prompts=TOKENS[:1], mask=torch.ones(1, 16)),
        dict(prompts=TOKENS[:1], mask=torch.ones(1, 16), cache_implementation="static"),
    ]:
        assert_close(generated(fused, **options), generated(ordinary, **options))
        assert_fused(fused)


@pytest.mark.parametrize("cache", [None, "static"])
def test_an_f32_model_generates_in_autocasts_dtype(cache, device):
    fused, ordinary = pair(base(), device)
    with torch.autocast(device, torch.float16):
        tokens, logits = generated(fused, cache_implementation=cache)
    assert_fused(fused)
    mask = torch.nn.functional.pad(LEFT, (0, 7), value=True).to(device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    wanted = ordinary(tokens[:, :-1], mask, positions).logits[:, 5:].transpose(0, 1)
    assert_close([logits], [wanted], 0.01)
    assert torch.equal(logits, logits.half().float())


def test_guessed_tokens_are_cropped_from_the_cache(device):
    fused, ordinary = pair(base(), device)
    options = dict(prompts=TOKENS[:1, :5].repeat(1, 3), mask=torch.ones(1, 15))
    assert_close(
        generated(fused, prompt_lookup_num_tokens=3, **options), generated(ordinary, **options)
    )
    assert_fused(fused)


@pytest.mark.parametrize("cache", [None, "static"])
def test_the_ordinary_path_goes_on_after_right_padding(cache, device):
    fused, ordinary = pair(base(), device)
    options = dict(mask=LEFT.flip(1), cache_implementation=cache)
    assert_close(generated(fused, **options), generated(ordinary, **options))
    assert "has gaps" in str(fusion_report(fused))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_a_cache_passes_between_both_paths_and_its_copies_stay_apart(family, device):
    fused, ordinary = pair(base(family), device)
    tokens = TOKENS.to(device)
    wanted = ordinary(tokens).logits
    keyword, cache = cache_of(ordinary(tokens[:, :8]))

    def check(model, cache, start, end):
        found = model(tokens[:, start:end], **{keyword: cache}).logits
        assert_close([found], [wanted[:, start:end]])

    check(fused, cache, 8, 11)
    deep, shallow = copy.deepcopy(cache), copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    check(fused, cache, 11, 12)
    for each in deep, shallow:
        fused(tokens[:, :1], **{keyword: each})
    check(fused, cache, 12, 13)
    check(ordinary, cache, 13, 14)
    check(fused, cache, 14, 16)


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_a_pickled_cache_goes_on_along_both_paths(static, device):
    fused, ordinary = pair(base(), device)
    tokens = TOKENS.to(device)
    wanted = ordinary(tokens).logits
    keyword, _ = cache_of(ordinary(tokens))
    cache = transformers.StaticCache(fused.config, 16) if static else transformers.DynamicCache()
    fused(tokens[:, :8], **{keyword: cache})
    cache = pickle.loads(pickle.dumps(cache))
    for model, place in zip((fused, fused, ordinary), range(8, 11), strict=True):
        found = model(tokens[:, place, None], **{keyword: cache}).logits
        assert_close([found], [wanted[:, place, None]])

    file = io.BytesIO()
    fused(tokens[:, 11:], **{keyword: cache})
    torch.save(cache.layers[0].keys, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert torch.equal(loaded, cache.layers[0].keys)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_decoding_copies_the_cache_only_now_and_then(family):
    model = fuse_(base(family))
    keyword, cache = cache_of(model(TOKENS[:1].repeat(1, 8)))
    places = []
    for _ in range(20):
        model(TOKENS[:1, :1], **{keyword: cache})
        places.append(cache.layers[0].keys.untyped_storage().data_ptr())
    assert len(set(places)) == 1 and cache.get_seq_length() == 148


def test_a_dynamic_rope_follows_the_length(device):
    rope = dict(rope_type="dynamic", rope_theta=100.0, factor=2.0)
    fused, ordinary = pair(base(rope_parameters=rope, max_position_embeddings=8), device)
    assert_close(generated(fused), generated(ordinary))
    assert_fused(fused)


@pytest.mark.parametrize(("window", "batch"), [(0, 200), (2, 200), (3, 400)])
def test_a_table_shows_each_token_exactly_what_its_mask_does(window, batch, device):
    queries, past = 6, 2
    keys = torch.arange(past + queries)
    ends = (torch.rand(batch, queries) < 0.8).cumsum(1) + torch.randint(3, (batch, 1))
    starts = torch.randint(2, (batch, queries)).cumsum(1).maximum(ends - 3)
    mask = (keys >= starts[..., None]) & (keys < ends[..., None])
    sequences = read_mask(mask[:, None].to(device), torch.empty(batch, queries, 1), past, window)
    seen = torch.zeros(batch * queries, batch * len(keys), dtype=torch.bool)
    for query, query_count, key, key_count in sequences.laid_out(len(keys)).tolist():
        for index in range(query_count):
            end = key + key_count - query_count + index + 1
            start = max(key, end - sequences.window) if sequences.window else key
            seen[query + index, start:end] = True
    assert torch.equal(seen, torch.block_diag(*mask))
    assert len(sequences.table) < mask.any(-1).sum()
