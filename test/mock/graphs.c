/* The mock driver's graph calls. No mock stream ever captures, so no valid graph exists and they all fail. */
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
