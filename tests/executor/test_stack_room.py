import resource

from jumar.executor.startup import with_stack_room


def test_deep_calls_with_stack_room_map_no_fresh_memory():
    def descend(depth):
        return depth and descend(depth - 1)

    @with_stack_room
    def page_faults(descents):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(descents):
            descend(500)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    # Without the room, each descent maps several chunks and faults on every page of them.
    assert page_faults(descents=1000) < 1000
