"""How GPT-2 knows that "When Mary and John went to the store, John gave a drink to" ends in " Mary".

docs/tutorial.md walks through this file. It takes about half a minute on two cores, and writes three figures.
"""

import rikugan as rk

p = rk.load("gpt2")
why = p.why("When Mary and John went to the store, John gave a drink to", " Mary", " John", prove=False, bos=True)
print(why)

answer_first = "When [[answer:{}]] and [[other:{}]] went to the store, [[again:{}]] gave a drink to"
answer_second = "When [[other:{}]] and [[answer:{}]] went to the store, [[again:{}]] gave a drink to"


def pair(names: str, strangers: str) -> rk.Pair:
    first, second, again = names.split()
    story, answer = (answer_first, first) if again == second else (answer_second, second)
    clean, corrupt = (rk.Prompt.marked(story.format(*each.split())) for each in (names, strangers))
    return rk.Pair(clean, corrupt, f" {answer}", f" {again}")


pairs = [
    pair("Mary John John", "Alice Peter Frank"),
    pair("Emma Paul Paul", "James Anna Mark"),
    pair("Tom Sarah Tom", "Kate David Laura"),
    pair("Eric Lisa Eric", "Susan Adam Helen"),
]

where = p.causal.patch("resid_pre", "span").run(pairs[:2])
where.plot().savefig("where.png")


def strongest(result: rk.ProbeResult, n: int, sign: int = -1) -> list[str]:
    cells = [cell for cell in result.top(20) if sign * cell["normalized"] > 0][:n]
    print(*(f"{cell['layer']}.{cell['head']}: {cell['normalized']:+.2f}" for cell in cells), sep=", ")
    return [f"{cell['layer']}.{cell['head']}" for cell in cells]


direct = p.causal.path().sweep(pairs)
direct.plot().savefig("direct.png")
movers, opposed = strongest(direct, 3), strongest(direct, 2, sign=+1)

looks = p.attention.profile(queries="last").run([each.clean for each in pairs])
print(looks.labels["group"], looks["mass"][:, 9, 9].mean(0))

inhibitors = strongest(p.causal.path([f"{head}.q" for head in movers], positions="last").sweep(pairs), 4)
detectors = strongest(p.causal.path([f"{head}.v" for head in inhibitors], positions="again").sweep(pairs), 4)
shifters = strongest(p.causal.path("5.5.k 6.9.k").sweep(pairs), 1)

survey = p.attention.head_scores().run()
print(survey["induction"][5, 5], survey["duplicate_token"][3, 0], survey["previous_token"][4, 11])

unseen = [
    pair("Amy Kevin Kevin", "Jane Brian Steve"),
    pair("Daniel Julia Daniel", "Linda George Rachel"),
    pair("Claire Robert Robert", "Michael Linda Brian"),
    pair("George Rachel George", "Steve Amy Jane"),
]
silence = []
for layer, head in (map(int, name.split(".")) for name in inhibitors):
    ablation = p.causal.ablate(f"blocks.{layer}.attn.hook_z", "layer", mode="mean", heads=[head])
    silence += ablation.edits(unseen[0].clean, reference=[each.corrupt for each in pairs])
test = p.sweep(unseen, {"without the inhibitors": silence})
print(test["baseline"], "becomes", test["score"][:, 0])
print(test["mean_effect"], "from", test["effect_low"], "to", test["effect_high"])

edges = p.causal.eap_ig(steps=3).run(pairs)
edges.plot("diagram", count=40).savefig("circuit.png")
