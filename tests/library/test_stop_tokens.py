"""A reply ends on any end-of-sequence token that the checkpoint names."""

import pytest
from support import tiny

import rikugan as rk

HELLO = [{"role": "user", "content": "hello"}]


def written(prober):
    """The ids of a reply that nothing stops."""
    rec = prober.chat(HELLO, 12, stop_at_eos=False)
    return rec.token_ids[rec.prompt_length :]


@pytest.mark.parametrize("named_by", ["tokenizer", "config", "generation_config"])
def test_a_reply_ends_on_a_token_that_only_one_source_names(llama, named_by):
    reply = written(llama)
    end = reply[3]
    unused = next(token for token in range(100, 200) if token not in reply)
    model, tokenizer = tiny.llama(eos_token_id=unused), tiny.tokenizer()
    if named_by == "tokenizer":
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    else:
        getattr(model, named_by).eos_token_id = [end]

    rec = rk.Prober(model, tokenizer).chat(HELLO, 12)
    assert rec.stop_reason == "stop_token"
    assert rec.token_ids[rec.prompt_length :] == reply[: reply.index(end) + 1]


def test_a_folder_with_no_generation_config_ends_on_the_tokenizers_token(llama, tmp_path):
    reply, tokenizer = written(llama), tiny.tokenizer()
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(reply[3])
    tiny.llama(eos_token_id=2).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()

    rec = rk.load(tmp_path, device="cpu").chat(HELLO, 12)
    assert rec.token_ids[rec.prompt_length :] == reply[: reply.index(reply[3]) + 1]
