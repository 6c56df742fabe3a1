"""A few unrelated sentences, for methods that need to know what a model does on any text."""

SENTENCES = (
    "The committee will publish its report on housing next spring.",
    "How do I remove a coffee stain from a wool jumper?",
    "Glaciers carve valleys as they grind slowly downhill.",
    "Tell me a joke about a penguin who runs a bakery.",
    "He missed the last bus and walked home through the rain.",
    "What is the difference between a violin and a viola?",
    "The function returns null when the list has no items.",
    "Please suggest a name for my new sailing boat.",
    "Shares fell sharply after the airline cut its forecast.",
    "Why did the ancient Egyptians build pyramids?",
    "She planted tulips along the fence behind the school.",
    "Is it safe to run with a sore knee?",
)
