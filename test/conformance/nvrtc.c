/* Tests that the kernel header compiles and runs under NVRTC, which has no system headers. */
#include <cuda_runtime_api.h>
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "test/conformance/ranks.h"

static const char source[] = "#include <ferry/device.h>\n"
                             "extern \"C\" __global__ void send(ferry_port port, ferry_ref to, int *status)\n"
                             "{\n"
                             "    *status = ferry_put_inline_signal(&port, to, 0, 1234, 8);\n"
                             "    *status |= ferry_flush(&port);\n"
                             "    *status |= ferry_wait(&port, 1);\n"
                             "}\n";

static char *compile_to_ptx(void)
{
    const char *options[] = {"-I" INCLUDE_FOLDER, "--gpu-architecture=compute_80"};
    nvrtcProgram program = NULL;
    size_t bytes = 0;
    CHECK(nvrtcCreateProgram(&program, source, "send.cu", 0, NULL, NULL) == NVRTC_SUCCESS);
    const nvrtcResult result = nvrtcCompileProgram(program, 2, options);
    CHECK(nvrtcGetProgramLogSize(program, &bytes) == NVRTC_SUCCESS);
    char *log = harness_alloc(bytes, 1);
    CHECK(nvrtcGetProgramLog(program, log) == NVRTC_SUCCESS);
    fputs(log, stderr);
    CHECK(result == NVRTC_SUCCESS && log[0] == '\0');
    free(log);
    CHECK(nvrtcGetPTXSize(program, &bytes) == NVRTC_SUCCESS);
    char *ptx = harness_alloc(bytes, 1);
    CHECK(nvrtcGetPTX(program, ptx) == NVRTC_SUCCESS);
    nvrtcDestroyProgram(&program);
    return ptx;
}

TEST(the_header_compiles_under_nvrtc_and_keeps_the_system_fence)
{
    char *ptx = compile_to_ptx();
    CHECK(strstr(ptx, "fence.acq_rel.sys") != NULL);
    free(ptx);
}

#if CUDART_VERSION >= 12080
TEST_RANKS(a_kernel_from_nvrtc_puts_and_waits, 1)
{
    if (!suite.has_gpu)
        test_skip("it needs a GPU");
    char *ptx = compile_to_ptx();
    cudaLibrary_t library = NULL;
    cudaKernel_t kernel = NULL;
    CHECK(cudaLibraryLoadData(&library, ptx, NULL, NULL, 0, NULL, NULL, 0) == cudaSuccess);
    CHECK(cudaLibraryGetKernel(&kernel, library, "send") == cudaSuccess);
    ferry_port port = ferry_channel_port(open_to(rank, 0));
    struct buffer data = share_data(rank, 8);
    int *status = alloc_host(rank, sizeof(*status));
    void *arguments[] = {&port, &data.ref, &status};
    *status = FERRY_AGAIN;
    CHECK(cudaLaunchKernel(kernel, (dim3){1, 1, 1}, (dim3){1, 1, 1}, arguments, 0, NULL) == cudaSuccess);
    CHECK(cudaDeviceSynchronize() == cudaSuccess);
    CHECK_OK(*status);
    CHECK_EQUAL(word_at(data.base), 1234);
    free(ptx);
}
#endif
