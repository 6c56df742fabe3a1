"""What instruction tuning changed in SmolLM2-135M, as docs/diff.md shows it. It takes a few minutes on a CPU."""

import rikugan as rk

QUESTIONS = [
    *("Why is the sky blue?", "Name a red fruit.", "Who wrote Hamlet?", "What is 7 times 8?"),
    *("Tell me a joke.", "How do I boil an egg?", "Where is Peru?", "Say hello in French."),
    *("Can fish hear?", "Suggest a name for a cat.", "What is a prime number?", "I feel tired today."),
]

d = rk.diff("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
chats = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}] for text in QUESTIONS]
print(d.scan(rk.sample_text(), top=3))
print(d.scan(chats, top=3))
print(d.weights(directions=1))
print(d.activations(rk.sample_text()))
print(d.locate(chats, head_layers=2))
