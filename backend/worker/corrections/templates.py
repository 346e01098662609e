"""Continue a begun reply or open its reasoning, and make a template's or schema's error a 400."""

from typing import Any

from mlx_vlm import server
from mlx_vlm.prompt_utils import extract_text_from_content
from mlx_vlm.server.generation import ResponseGenerator
from mlx_vlm.server.responses_state import prompt_has_open_thinking
from mlx_vlm.tools.registry import _infer_tool_parser_from_processor, load_tool_module

from ..hooks import Function, Setup, wrap
from ..messages import Message
from ..request_state import current
from ..wire import ToolFormat


def install(setup: Setup) -> None:
    @wrap(server, "apply_chat_template")
    def render(original: Function, *args: Any, **kwargs: Any) -> Any:
        state = current.get()
        begun = ""
        if state.options.continue_reply:
            processor, config, (*messages, last), *rest = args
            args = (processor, config, messages, *rest)
            begun = extract_text_from_content(last["content"])
        try:
            prompt = original(*args, **kwargs)
        except Exception as error:  # a template is the model's own code, and raises what it likes
            refusal = Message("The model's chat template rejected this: {error}", error=error)
            raise state.refuse(refusal) from error
        if state.options.force_thinking and not prompt_has_open_thinking(prompt):
            return prompt + "<think>\n"
        if begun:
            return prompt + begun
        return prompt

    @wrap(server, "build_json_schema_logits_processor")
    def compile_schema(original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except ValueError as error:
            refusal = Message("The schema cannot be used: {error}", error=error)
            raise current.get().refuse(refusal, of_format=True) from error

    @wrap(ResponseGenerator, "_initialize_model")
    def describe(original: Function, self: Any) -> None:
        original(self)
        parser = _infer_tool_parser_from_processor(self.processor)
        call_start = load_tool_module(parser).tool_call_start if parser else None
        setup.facts.tools = ToolFormat(parser, call_start)
