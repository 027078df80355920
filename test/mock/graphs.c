/* No stream of the mock ever captures, so there is no graph that these could be given. */
#include "test/mock/calls.h"

CALL(GraphAddEventRecordNode, 11010, NEEDS_INIT,
     (CUgraphNode * node, CUgraph graph, const CUgraphNode *after, size_t count, CUevent event),
     (node, graph, after, count, event))
{
    return CUDA_ERROR_INVALID_VALUE;
}

CALL(GraphAddDependencies, 10000, NEEDS_INIT,
     (CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count), (graph, from, to, count))
{
    return CUDA_ERROR_INVALID_VALUE;
}

CALL(GraphRemoveDependencies, 10000, NEEDS_INIT,
     (CUgraph graph, const CUgraphNode *from, const CUgraphNode *to, size_t count), (graph, from, to, count))
{
    return CUDA_ERROR_INVALID_VALUE;
}
