"""Three turns of chat on a stand-in for each well-known chat model, against transformers' own generation."""

import pytest
import torch
from support import stand_ins, templates
from support.stand_ins import STAND_INS
from support.tiny import close

import rikugan as rk

SYSTEM = {"role": "system", "content": "be brief"}
QUESTIONS = ["hello", " and then? ", "why é"]


def three_turns(p, options, max_tokens):
    """Each reply, which goes on from the one before, with the ids that transformers makes of its chat."""
    messages, rec, words = [SYSTEM], None, getattr(p.processor, "tokenizer", p.processor)
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        rec = p.chat(messages, max_tokens, template_options=options, after=rec)
        ids = words.apply_chat_template(messages, add_generation_prompt=True, **options or {})["input_ids"]
        assert rec.token_ids[: rec.prompt_length] == ids
        yield rec, torch.tensor([ids])
        messages.append(p.reply(rec))


@pytest.mark.slow
@pytest.mark.parametrize("name", STAND_INS)
def test_three_turns(name, tmp_path):
    stand_in, p = STAND_INS[name], rk.load(stand_ins.save(name, tmp_path))
    for rec, ids in three_turns(p, stand_in.options, 3):
        n_new = len(rec.token_ids) - rec.prompt_length
        own = p.model.generate(
            ids, max_new_tokens=n_new, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        assert rec.token_ids == own.sequences[0].tolist()
        close(rec.logits(range(rec.prompt_length - 1, len(rec.token_ids) - 1)), torch.cat(own.logits), 2e-3)

    reply = {"role": "assistant", "content": "hi there"}
    reply |= {"reasoning_content": "a greeting"} if "a greeting" in stand_in.written else {}
    for rec, _ in three_turns(templates.script(p, lambda prompt: stand_in.written), stand_in.options, 60):
        assert (rec.continuation, p.reply(rec)) == (stand_in.written, reply)
