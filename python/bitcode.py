"""Compiles ferry.triton's calls to LLVM bitcode: bitcode.py CAPABILITY SOURCE OUTPUT CLANG [ARGUMENT...]"""

import re
import subprocess
import sys

capability, source, output, *clang = sys.argv[1:]

FRONT_END = [
    *("-x", "cuda", "-std=c++17", "--cuda-device-only", "-nocudainc", "-nocudalib"),
    # Triton chooses the target, and clang 14 knows none after sm_86. So only the header learns of it.
    *("--cuda-gpu-arch=sm_80", "-U__CUDA_ARCH__", f"-D__CUDA_ARCH__={capability}0"),
    "-DFERRY_CUDA_RELEASE=1208",  # of the ptxas in Triton 3.6
    *("-Wall", "-Wextra", "-MD", "-MF", f"{output}.d", "-MT", output),
]
BACK_END = ["-x", "ir", "--target=nvptx64-nvidia-cuda", "-Wno-unused-command-line-argument"]
# Triton optimises, once it knows the constant arguments. The level only makes clang mark the code for that.
UNOPTIMISED = ["-O2", "-Xclang", "-disable-llvm-passes", "-emit-llvm", "-Wno-unknown-cuda-version"]

text = subprocess.check_output([*clang, *FRONT_END, *UNOPTIMISED, "-S", source, "-o", "-"], text=True)
# A kernel's options say whether libdevice flushes denormals. This flag would overrule or contradict them.
text = re.sub(r'i32 4, !"nvvm-reflect-ftz"', 'i32 4, !"unused"', text)
subprocess.run([*clang, *BACK_END, *UNOPTIMISED, "-c", "-", "-o", output], input=text, text=True, check=True)
