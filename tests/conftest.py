import asyncio
import gc
import signal
import sys

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    # A busy machine must not fail a test.
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
    # Some tests fail a property on purpose, and explaining a failure takes seconds.
    phases=set(hypothesis.Phase) - {hypothesis.Phase.explain},
)
hypothesis.settings.load_profile("seeded")

# A shell starts its background jobs with SIGINT ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


def uvloop_loop():
    import uvloop

    return uvloop.new_event_loop()


LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop_loop, "eager": eager_loop}


def pytest_addoption(parser):
    parser.addoption(
        "--loop",
        action="append",
        choices=LOOPS,
        help="an event loop to run the async tests on; may be repeated (default: asyncio)",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from scanning the SDKs and frameworks again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_asyncio_loop_factories(config, item):
    names = config.getoption("--loop") or ["asyncio"]
    if sys.version_info < (3, 12):  # There is no eager task factory yet.
        names = [name for name in names if name != "eager"] or ["asyncio"]
    return {name: LOOPS[name] for name in names}


@pytest.fixture
def runtime_options():
    """What `start` adds to each runtime. The Redis tests override it with a coordinator."""
    return dict


@pytest.fixture
async def start(runtime_options):
    """Starts runtimes, closes them after the test, and checks that they leave no task."""
    from toolrt import Runtime

    runtimes = []

    async def start(*tools, **options):
        runtimes.append(Runtime(tools, **runtime_options(), **options))
        await runtimes[-1].start()
        return runtimes[-1]

    before = asyncio.all_tasks()
    yield start
    for runtime in runtimes:
        await runtime.aclose(timeout=0)
    assert asyncio.all_tasks() - before - {asyncio.current_task()} == set()
