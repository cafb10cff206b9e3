# Run by `make test-native`. Nothing is optimised, because compiling is most of the cost.
OUT := build/native
ARM64_CXX ?= aarch64-linux-gnu-g++
QEMU ?= qemu-aarch64

.PHONY: all format harnesses sanitized extension arm64
all: format extension sanitized arm64 harnesses

include tests/native/build.mk

PROGRAM := $(wildcard tests/native/*.cpp) $(KERNELS)

$(eval $(call flavour,sanitized,$(CXX) $(SANITIZE) $(BINDING_FLAGS)))
$(eval $(call flavour,arm64,$(ARM64_CXX)))

format:
	@$(BIN)/clang-format --dry-run --Werror \
		$(wildcard $(foreach folder,tfbridge/native tests/native fuzz,$(folder)/*.cpp $(folder)/*.h))

harnesses:
	@$(CXX) $(filter-out -MMD -MP,$(FLAGS)) -fsyntax-only fuzz/*.cpp

$(OUT)/_kernels.so: $(call objects,sanitized,$(BINDINGS) $(KERNELS)) $(OUT)/nanobind.o
	@$(CXX) $(SANITIZE) -shared $^ -o $@

# ASan must find the C++ runtime when it starts. Python leaks by design.
extension: $(OUT)/_kernels.so
	@LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/python tests/native/with_kernels.py $< pytest -q -p pytest_timeout --capture=sys \
		tests/native -k 'not plainer_kernels'

$(OUT)/sanitized/checks: $(call objects,sanitized,$(PROGRAM))
	@$(CXX) $(SANITIZE) -pthread $^ -o $@

sanitized: $(OUT)/sanitized/checks
	TFBRIDGE_PORTABLE=1 $<
	TFBRIDGE_PORTABLE=avx2 $<
	TFBRIDGE_PORTABLE= $<

$(OUT)/arm64/checks: $(call objects,arm64,$(PROGRAM))
	@$(ARM64_CXX) -static -pthread $^ -o $@

ifeq ($(shell command -v $(ARM64_CXX) >/dev/null && command -v $(QEMU)),)
arm64:
	@echo "Skipped the arm64 checks, which need $(ARM64_CXX) and $(QEMU)."
else
arm64: $(OUT)/arm64/checks
	TFBRIDGE_PORTABLE=1 $(QEMU) $<
	TFBRIDGE_PORTABLE= $(QEMU) $< | grep 'passed with hardware CRC on'
endif

-include $(DEPENDENCIES)
