"""The one place where tests reach the parts of an `LLM`."""


def engine_of(llm):
    return llm.llm_engine


def core_of(llm):
    return engine_of(llm).core


def stats_of(llm):
    return core_of(llm).stats()


def pool_of(llm):
    return core_of(llm).pool


def executor_of(llm):
    return core_of(llm).executor


def worker_of(llm):
    """Only for a lone worker in this process."""
    return executor_of(llm).workers.worker


def model_of(llm):
    return worker_of(llm).target.model


def draft_model_of(llm):
    return worker_of(llm).draft.model


def footprint_of(llm):
    return worker_of(llm).memory_profile.footprint


def async_engine_of(llm):
    """The engine of an `AsyncLLM`."""
    return llm._engine
