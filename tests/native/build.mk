# How the checks and the fuzzers compile the C++. The includer sets OUT, and runs from the root.
BIN ?= .venv/bin

BINDINGS := $(wildcard tfbridge/native/bind_*.cpp)
KERNELS := $(filter-out $(BINDINGS),$(wildcard tfbridge/native/*.cpp))

# The floating-point flags are those of CMakeLists.txt.
FLAGS := -std=c++17 -ffp-contract=off -fno-trapping-math -Wall -Wextra -Werror -Wno-psabi -MMD -MP \
	-iquote tfbridge/native -iquote tests/native
# vptr needs a part of the runtime that atheris lacks, and nothing here has virtual methods.
SANITIZE := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr \
	-fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -g1

NANOBIND := $(shell $(BIN)/python -c 'import nanobind; print(nanobind.__path__[0])')
PYTHON_HEADERS := $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
BINDING_FLAGS := -fPIC -fvisibility=hidden -isystem $(PYTHON_HEADERS) \
	-isystem $(NANOBIND)/include -isystem $(NANOBIND)/ext/robin_map/include

# $(call objects,FLAVOUR,SOURCES)
objects = $(patsubst %.cpp,$(OUT)/$(1)/%.o,$(2))

# $(eval $(call flavour,FLAVOUR,COMPILER AND FLAGS))
define flavour
$(OUT)/$(1)/%.o: %.cpp $(MAKEFILE_LIST)
	@mkdir -p $$(@D)
	@$(2) $(FLAGS) -c $$< -o $$@
endef

$(OUT)/nanobind.o: $(NANOBIND)/src/nb_combined.cpp
	@mkdir -p $(@D)
	@$(CXX) -std=c++17 -fno-strict-aliasing $(BINDING_FLAGS) -c $< -o $@

DEPENDENCIES := $(wildcard $(OUT)/*/*/*.d $(OUT)/*/*/*/*.d)
.SECONDARY:
.DELETE_ON_ERROR:
