"""How a prompt ends; and complaints of the chat template or a schema, as the client's."""

from typing import Any

from mlx_vlm import server
from mlx_vlm.prompt_utils import extract_text_from_content
from mlx_vlm.server.generation import ResponseGenerator
from mlx_vlm.server.responses_state import prompt_has_open_thinking
from mlx_vlm.tools.registry import _infer_tool_parser_from_processor, load_tool_module

from .hooks import Function, Setup, wrap
from .trace import current


def install(setup: Setup) -> None:
    @wrap(server, "apply_chat_template")
    def render(original: Function, *args: Any, **kwargs: Any) -> Any:
        trace, begun = current.get(), ""
        if trace.options.get("continue_reply"):
            processor, config, (*messages, last), *rest = args
            args = (processor, config, messages, *rest)
            begun = extract_text_from_content(last["content"])
        try:
            prompt = original(*args, **kwargs)
        except Exception as error:  # a template is the model's own code, and raises what it likes
            raise trace.refuse(f"The model's chat template rejected this: {error}") from error
        if trace.options.get("force_thinking") and not prompt_has_open_thinking(prompt):
            return prompt + "<think>\n"
        return prompt + begun if begun else prompt

    @wrap(server, "build_json_schema_logits_processor")
    def compile_schema(original: Function, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except ValueError as error:
            raise current.get().refuse(
                f"The schema cannot be used: {error}", format=True
            ) from error

    @wrap(ResponseGenerator, "_initialize_model")
    def describe(original: Function, self: Any) -> None:
        original(self)
        parser = setup.facts["tool_parser"] = _infer_tool_parser_from_processor(self.processor)
        setup.facts["tool_call_start"] = parser and load_tool_module(parser).tool_call_start
