"""Which requests belong together, and the totals of conversations and of usage."""

import itertools
import json
import time

import pytest

from mlx_console.backend.conversation.traces import Tracer
from mlx_console.backend.protocols import conversation_of
from mlx_console.backend.store import links
from mlx_console.backend.store.database import Database
from mlx_console.backend.store.tables import Link, Request
from support import script
from support.running import command, prose, until, user

SYSTEM = [{"role": "system", "content": "You are an agent."}]
TOOLS = [{"type": "function", "function": script.TOOL}]
TASK = "Find every caller of parse_header."
SUMMARY = "\n".join(
    f"{n}. The person asked about the parser, and step {n} is done." for n in range(9)
)


def said(text):
    return [{"role": "assistant", "content": text}]


def step(call_id, result, name="read", **arguments):
    call = {"id": call_id, "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


@pytest.fixture
def send(tmp_path):
    """Logs a request with its reply. Returns (conversation, parent, relation)."""
    database, numbers = Database(tmp_path / "console.db"), itertools.count(1)

    def send(messages, reply="Yes.", calls=(), status="done", later=0, key=None, **fields):
        number = next(numbers)
        row = Request(
            id=number, created_at=time.time() + later, model="m", route="", status=status, key=key
        )
        body = {"messages": messages, "tools": TOOLS} | fields
        tracer = Tracer(conversation_of("chat/completions", body), key or "")
        calls = [
            {"id": f"call_{number:020}", "name": name, "arguments": json.dumps(values)}
            for name, values in calls
        ]
        with database.writing() as session:
            session.add(row)
            session.flush()
            links.add(session.connection(), row, tracer.of_request())
            links.finish(
                session.connection(), row, tracer.of_reply({"answer": reply, "tool_calls": calls})
            )
            link = session.get(Link, number)
        return link.conversation_id, link.parent_id, link.relation

    return send


def test_interleaved_conversations_with_one_system_prompt_stay_apart(send):
    one, two = SYSTEM + user("Fix the parser."), SYSTEM + user("Write the docs.")
    assert [send(one), send(two)] == [(1, None, "start"), (2, None, "start")]
    assert send(two + said("Yes.") + user("Go on.")) == (2, 2, "next")
    assert send(one + said("Yes.") + user("Go on.")) == (1, 1, "next")


def test_conversations_that_begin_alike_are_told_apart_by_their_replies(send):
    send(user("hi"), "Hello!")
    send(user("hi"), "Good day.")
    assert send(user("hi") + said("Hello!\n") + user("and?"))[0] == 1
    assert send(user("hi") + said("Good day.") + user("and?"))[0] == 2


def test_with_the_same_reply_too_each_is_continued_once(send):
    send(user("hi"))
    send(user("hi"))
    followed = [send(user("hi") + said("Yes.") + user(text)) for text in ("one", "two")]
    assert sorted(followed) == [(1, 1, "next"), (2, 2, "next")]


def test_an_edit_and_a_regenerated_reply_are_branches(send):
    start = user("Plan a trip.") + said("Yes.")
    send(start[:1])
    send(start + user("To Lisbon."))
    assert send(start + user("To Porto.")) == (1, 1, "branch")
    assert send(start + user("To Porto.")) == (1, 1, "branch")
    assert send(start + user("To Lisbon.") + said("Yes.") + user("When?")) == (1, 2, "next")


def test_what_agents_rewrite_between_turns_does_not_part_them(send):
    def request(time, reminder, result, *rest):
        opening = [{"role": "system", "content": f"It is {time}."}]
        opening += user(f"<system-reminder>{reminder}</system-reminder>Fix it.")
        return opening + (step("a", result) if result else []) + list(rest)

    send(request("14:02", "todo: 1", None))
    send(request("14:03", "todo: 2", "the whole file"))
    late = {"role": "system", "content": "A file changed."}
    assert send(request("14:04", "", "[cleared]", late, *step("b", "more"))) == (1, 2, "next")


@pytest.mark.parametrize("kept_start", [0, 1])
def test_a_trimmed_history_goes_on_from_its_last_reply(send, kept_start):
    history = []
    for number in range(4):
        history += user(f"Question {number}")
        send(history, f"Answer {number}")
        history += said(f"Answer {number}")
    assert send(history[:kept_start] + history[-2:] + user("More")) == (1, 4, "next")


def test_a_sub_agent_joins_the_conversation_that_called_it(send):
    main = SYSTEM + user("Refactor the parser.")
    send(main, "", [("Task", {"tasks": [{"prompt": TASK}]})])
    parts = [{"type": "text", "text": text} for text in ("Today is Monday.", f"{TASK}\n")]
    helper = [{"role": "system", "content": "You search."}, *user(parts)]
    assert send(helper) == (1, 1, "sub-agent")
    assert send(helper + step("g", "3 callers")) == (1, 2, "next")
    assert send(main + step("t", "3 callers", "Task", prompt=TASK)) == (1, 1, "next")
    assert send(user(TASK), later=3600) == (5, None, "start")


@pytest.mark.parametrize(
    "compacted",
    [
        user(f"We ran out of room.\n{SUMMARY}\nGo on.") + step(f"call_{1:020}", "the last result"),
        user("Fix it.") + user(f"Another model wrote this summary:\n{SUMMARY}"),
        user("What did we do so far?") + said(SUMMARY) + user("Continue."),
        user(SUMMARY)
        + said("Got it.")
        + user("A recent file.")
        + step(f"call_{1:020}", "the last result"),
    ],
    ids=["claude", "codex", "opencode", "qwen"],
)
def test_a_conversation_goes_on_from_its_summary(send, compacted):
    send(user("Fix it."), calls=[("read", {})])
    send(user("Fix it.") + said("Yes.") + user("Summarise."), f"<summary>\n{SUMMARY}\n</summary>")
    assert send(compacted) == (1, 2, "quote")
    assert send(compacted + step("b", "more")) == (1, 3, "next")


def test_a_transcript_quotes_its_conversation_and_a_copied_text_does_not(send):
    send(user("Fix it."), "", [("read", {"path": "/work/parser.py"})])
    transcript = '[User]: Fix it.\n[Assistant tool call]: read({"path":"/work/parser.py"})'
    assert send(user(transcript), tools=[]) == (1, 1, "aside")
    send(user(f"Copy this:\n{SUMMARY}"), SUMMARY)
    assert send(user(f"Translate this:\n{SUMMARY}")) == (4, None, "start")


def test_a_client_that_rewrites_its_newest_message_is_followed_by_the_reply(send):
    answer = "The manual says that the valve opens at four bar."
    send(user("Context: page 12.\nWhen does it open?"), answer)
    history = user("When does it open?") + said(answer)
    assert send(history + user("Context: page 3.\nCheck it."), "", [("read", {})]) == (1, 1, "next")
    assert send(history + user("Check it.") + step(f"call_{2:020}", "4 bar")) == (1, 2, "next")


def test_a_begun_reply_is_no_part_of_the_history(send):
    send(user("Name a colour.") + said("Answer:"), " red", continue_final_message=True)
    history = user("Name a colour.") + said("Answer: red") + user("Another.") + said("Answer:")
    assert send(history, continue_final_message=True) == (1, 1, "next")


def test_an_old_greeting_alone_joins_nothing(send):
    send(user("hi"))
    shopping = SYSTEM + user("hi") + said("Welcome.") + user("Any hats?")
    assert send(shopping, later=3600) == (2, None, "start")


def test_only_an_abandoned_first_request_is_retried(send):
    send(user("A long prompt."), "", status="cancelled")
    assert send(user("A long prompt.")) == (1, 1, "retry")
    assert send(user("A long prompt.")) == (3, None, "start")


def test_shared_examples_and_other_keys_make_no_conversation(send):
    examples = user("good") + said("positive") + user("bad") + said("negative")
    assert [send(examples + user(text))[0] for text in ("fine", "poor")] == [1, 2]
    send(user("hi"), key="ann")
    assert send(user("hi") + said("Yes.") + user("and?"), key="bob") == (4, None, "start")


def conversations(console):
    return console.api("GET", "conversations")["conversations"]


def usage(console):
    return console.api("GET", "usage", days=2)["days"]


def test_each_protocols_turns_are_grouped_and_a_cache_break_is_explained(start):
    console = start()
    tools = [{"type": "function", **script.TOOL}]
    first = console.openai.responses.create(model="agent", input=script.WEATHER, tools=tools)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id}
    history = user(prose(400))
    for clock in ("14:02", "14:02", "14:03"):
        reply = console.anthropic.messages.create(
            model="text", system=f"It is {clock}.", messages=history, max_tokens=4
        )
        history += said(reply.content[0].text) + user("Go on.")
    console.openai.responses.create(
        model="agent",
        input=[result | {"output": script.RESULT}],
        tools=tools,
        previous_response_id=first.id,
    )
    listed = conversations(console)
    assert [(one["id"], one["model"], one["requests"]) for one in listed] == [
        (1, "agent", 2),
        (2, "text", 3),
    ]
    rows = console.requests(conversation=2)
    assert [(row["id"], row["conversation"]) for row in rows] == [(4, 2), (3, 2), (2, 2)]
    for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
        assert listed[1][name] == sum(row[name] for row in rows) > 0
    assert [row["id"] for row in console.requests(conversation=2, q="go on", before=4)] == [3]
    assert console.requests(conversation=1, q="go on") == console.requests(conversation=0) == []
    page = console.http.get("/conversations/2").text
    assert "The cache last broke at turn 3: the system prompt differs at" in page
    assert listed[1]["client"] in page
    words = " ".join(console.http.get("/conversations/1").text.split())
    assert "to have missed the cache. The stage" in words
    assert console.http.get("/conversations/3").status_code == 404


def test_a_miss_that_only_the_figures_show_is_on_the_page(quick):
    quick.chat("text", "hi")
    quick.chat("text", user("hi") + said("All is quite well.") + user("and?"))
    with Database(quick.home / "console.db").writing() as session:
        figures = "UPDATE request SET prompt_tokens = 500 * id, cached_tokens = 0"
        session.connection().exec_driver_sql(figures)
    page = quick.http.get("/conversations/1").text
    assert "The cache last broke at turn 2: the cause is unknown" in page
    assert "500 tokens recomputed" in page and "There are none" not in page


def test_usage_outlasts_retention_and_a_repair_and_conversations_follow_the_log(quick):
    quick.set(store_bodies=False)
    quick.chat("text", "hi")
    quick.chat("text", user("hi") + said("All is quite well.") + user("and?"))
    assert quick.post("no such model").status_code == 404
    quick.anthropic.messages.count_tokens(model="text", messages=user("hi"))
    counted, grouped = usage(quick), conversations(quick)
    figures = [(d["model"], d["key"], d["requests"], d["prompt_tokens"]) for d in counted]
    assert figures == [("", None, 1, 0), ("text", None, 3, 20)]
    assert [(one["requests"], one["preview"]) for one in grouped] == [(1, ""), (2, "")]

    quick.stop()
    command(quick.home, "repair")
    with Database(quick.home / "console.db").writing() as session:
        session.get(Request, 1).created_at -= 10 * 86400
    quick.start()
    assert (usage(quick), conversations(quick)[1]["prompt_tokens"]) == (counted, 20)
    quick.set(retention_days=5)
    until(lambda: len(quick.requests()) == 3)
    kept = conversations(quick)[1]
    assert (kept["id"], kept["requests"], kept["prompt_tokens"]) == (1, 1, 10)
    quick.set(retention_days=1e-9)
    until(lambda: not quick.requests())
    assert (conversations(quick), usage(quick)) == ([], counted)


def test_a_conversation_that_goes_on_while_the_log_is_grouped_stays_whole(quick):
    quick.chat("text", "hi")
    quick.stop()
    with Database(quick.home / "console.db").writing() as session:
        db = session.connection()
        db.exec_driver_sql("DELETE FROM conversation")
        db.exec_driver_sql("DELETE FROM link")
    quick.start()
    # As an upgrade leaves it. The console has looked already, so it is like one far behind.
    with Database(quick.home / "console.db").writing() as session:
        session.add(Link(request_id=1))
    quick.chat("text", user("hi") + said("All is quite well.") + user("and?"))
    assert "request 1 is next" in quick.http.get("/conversations").text
    quick.restart()
    assert [(one["requests"], one["prompt_tokens"]) for one in conversations(quick)] == [(2, 20)]


def test_a_request_that_a_crash_cut_off_is_counted_once(quick):
    quick.chat("text")
    with quick.connect("text", "hang"):
        until(lambda: len(conversations(quick)) == 2)
        quick.process.kill()
        quick.process.wait()
    for start in (quick.start, quick.restart):
        start()
        assert [day["requests"] for day in usage(quick)] == [2]
