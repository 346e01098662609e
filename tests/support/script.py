"""What the trained `agent` checkpoint says. Each phrase is one token, so it learns in seconds."""

WEATHER = "What is the weather in Paris?"
RESULT = "18 degrees"
THINK = "Think it over."
STRAY = "Close it twice."
LOOP = "Go round."
SCRIBBLE = "Call it for ever."
BRIEF = "End early."
SECOND_END = "<|done|>"

CALL = ["<tool_call>", "\n<function=get_weather>", "\n<parameter=city>\n", "Paris"]
CALL += ["\n</parameter>\n", "</function>", "\n</tool_call>"]
ANSWER = ["It is ", "mild", " outside."]
THOUGHT = ["<think>", "Let me see.", "</think>", "Four."]
CYCLE = ["I should check the file again", " and then", " try once more. "]

TOOL = {
    "name": "get_weather",
    "description": "Look up the weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
OTHER_TOOL = {"name": "get_time", "description": "Look up the time.", "parameters": {}}

WORDS = [
    WEATHER,
    RESULT,
    THINK,
    STRAY,
    LOOP,
    SCRIBBLE,
    BRIEF,
    SECOND_END,
    *CALL,
    *ANSWER,
    *THOUGHT,
    *CYCLE,
]
WORDS += ["system", "user", "assistant", "tool", "</tool_call>", "Extra.", "Bye."]
WORDS += [TOOL["name"], TOOL["description"]]


def lessons(shuffle, tokenizer):
    def render(*messages, tools=None):
        noise = "".join(shuffle.choices("abc def", k=shuffle.randrange(6)))
        opening = [{"role": "system", "content": noise}] * bool(noise)
        return tokenizer.apply_chat_template(
            [*opening, *messages], tools=tools, tokenize=False, add_generation_prompt=True
        )

    def user(text):
        return {"role": "user", "content": text}

    end = "<|im_end|>"
    tools = [{"type": "function", "function": TOOL}]
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": TOOL}]}
    result = {"role": "tool", "content": RESULT}
    return [
        (render(user(WEATHER), tools=tools), "".join(CALL) + end),
        (render(user(WEATHER), called, result, tools=tools), "".join(ANSWER) + end),
        (render(user(THINK)), "".join(THOUGHT) + end),
        (render(user(THINK)) + "<think>\n", "".join(THOUGHT[1:]) + end),
        (render(user(STRAY)), "".join(THOUGHT) + "</think>Extra." + end),
        (render(user(LOOP)), "".join(CYCLE) * 12),
        (render(user(SCRIBBLE), tools=tools), "".join(CALL[:3] + CYCLE * 10)),
        (render(user(BRIEF)), f"Bye.{SECOND_END}Extra.{end}"),
    ]
