# Run by `make fuzz`. Each target keeps its corpus, its log and what it found in build/fuzz/TARGET.
OUT := build/fuzz
CLANG ?= clang++
FUZZ_SECONDS ?= 600
NATIVE := framing example sequence_example
IN_PYTHON := tensor index stream steps ids image sound
FUZZ_TARGETS ?= $(NATIVE) $(IN_PYTHON)

.PHONY: all $(NATIVE) $(IN_PYTHON)
all: $(FUZZ_TARGETS)

include tests/native/build.mk

COMPILE := $(CLANG) -O1 $(SANITIZE) -fno-sanitize=function
$(eval $(call flavour,traced,$(COMPILE) -fsanitize=fuzzer-no-link $(BINDING_FLAGS)))
# Coverage of the references would steer the search towards them.
$(eval $(call flavour,untraced,$(COMPILE)))

TRACED := $(call objects,traced,$(KERNELS))
ORACLES := $(call objects,untraced,$(wildcard tests/native/agree_*.cpp))

$(OUT)/%/fuzzer: $(OUT)/untraced/fuzz/%.o $(ORACLES) $(TRACED)
	@mkdir -p $(@D)
	@$(COMPILE) -fsanitize=fuzzer $^ -o $@

$(OUT)/seeds: $(OUT)/untraced/fuzz/seeds.o
	@$(COMPILE) $^ -o $@

$(OUT)/_kernels.so: $(call objects,traced,$(BINDINGS)) $(TRACED) $(OUT)/nanobind.o
	@$(CLANG) -shared $^ -o $@

# Not in the dev extra, since it has wheels for few platforms.
$(OUT)/atheris:
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --target $@ atheris

OPTIONS = -timeout=25 -print_final_stats=1 -artifact_prefix=$(OUT)/$@/ $(OUT)/$@/corpus
SEARCH = -max_total_time=$(FUZZ_SECONDS) -max_len=8192 $(OPTIONS)
LOGGED = >>$(OUT)/$@/log 2>&1 || { tail -n 60 $(OUT)/$@/log; exit 1; }
START = mkdir -p $(OUT)/$@/corpus && : >$(OUT)/$@/log
SUMMARY = echo "$@: $$(grep -m1 DONE $(OUT)/$@/log)"

# The search uses this processor's best kernels. The others then get every input that it kept.
$(NATIVE): %: $(OUT)/%/fuzzer $(OUT)/seeds
	@$(START)
	@$(OUT)/seeds $@ $(OUT)/$@/corpus
	@$< $(SEARCH) $(LOGGED)
	@TFBRIDGE_PORTABLE=avx2 $< -runs=0 $(OPTIONS) $(LOGGED)
	@TFBRIDGE_PORTABLE=1 $< -runs=0 $(OPTIONS) $(LOGGED)
	@$(SUMMARY)

# ASan must find the C++ runtime when it starts. Python leaks by design.
$(IN_PYTHON): $(OUT)/_kernels.so $(OUT)/atheris
	@$(START)
	@LD_PRELOAD="$(OUT)/atheris/asan_with_fuzzer.so $$($(CLANG) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$(OUT)/atheris \
		$(BIN)/python tests/native/with_kernels.py $< fuzz $@ $(SEARCH) $(LOGGED)
	@$(SUMMARY)

-include $(DEPENDENCIES)
