# make sft; make ppo; make eval TASK=scienceqa
# CONFIG is a preset or a YAML file. ARGS passes anything else on, such as ARGS="--set ppo.epochs=4".
# Without CONFIG, RUN or FROM, a command goes on with the run that prep, sft or ppo last worked on.
CONFIG ?= small
BEGUN := runs/.begun
LAST = $(patsubst %/run.json,%,$(lastword $(wildcard $(addsuffix /run.json,$(shell cat $(BEGUN) 2>/dev/null)))))
RUN ?= $(or $(and $(filter file,$(origin CONFIG)),$(if $(FROM),,$(LAST))),runs/$(basename $(notdir $(CONFIG))))
PYTHON ?= python3
BIN := .venv/bin
# For several GPUs: LAUNCH=".venv/bin/torchrun --nproc-per-node 8"
LAUNCH ?= $(BIN)/python
# Without the --, torchrun takes the script's --run for an option of its own.
START = $(filter-out --,$(LAUNCH)) --

flag = $(if $($(2)),--$(1) "$($(2))")
COMMON = $(call flag,data,DATA) $(call flag,society,SOCIETY) $(call flag,limit,LIMIT) $(ARGS)
# A run that exists, or the one it starts from, knows its config; a CONFIG that you type always wins.
KNOWN = $(and $(filter file,$(origin CONFIG)),$(or $(FROM),$(wildcard $(RUN)/run.json)))
TRAIN = $(if $(KNOWN),,--config "$(CONFIG)") --out "$(RUN)" $(call flag,from,FROM) $(call flag,task,TASK) $(COMMON)
MODELS = $(if $(or $(wildcard $(RUN)/run.json),$(filter-out file,$(origin RUN))),--run "$(RUN)",--config "$(CONFIG)")
READY := .venv/.installed
DEV := .venv/.installed-dev

.PHONY: demo prep sft ppo eval test test-real lint ablation study metaqa tabmwp bench bench-gpu presets begun

demo: $(READY)
	@echo "The demo builds two tiny models from configs. CONFIG=paper, for sft, ppo and eval, is Vicuna-7B with BLIP-2."
	$(BIN)/immo demo $(if $(filter file,$(origin RUN)),,--out "$(RUN)") $(ARGS)

prep: begun
	$(START) data_prep/prepare.py $(TRAIN)

sft: begun
	$(START) train/sft.py $(TRAIN)

ppo: begun
	$(START) train/ppo.py $(TRAIN)

eval: presets
	$(START) eval/evaluate.py $(MODELS) --task "$(or $(TASK),$(if $(filter tiny,$(CONFIG) $(notdir $(RUN))),shapes,scienceqa))" $(COMMON)

begun: presets
	@$(if $(filter --dry-run,$(ARGS)),,mkdir -p $(dir $(BEGUN)) && echo "$(RUN)" >> $(BEGUN))

presets: $(READY) $(if $(filter paper,$(CONFIG)),.venv/.installed-quantize)
	@echo "CONFIG=small (the default) is SmolLM2 with SmolVLM; modern is Qwen3.5-4B; paper is Vicuna-7B with BLIP-2."
	@$(if $(wildcard $(RUN)/run.json),$(if $(filter prep sft ppo eval,$(MAKECMDGOALS)),echo "Going on with $(RUN)."))

# The tests expect a CPU's precision, and some start two ranks. `make bench-gpu` runs those for a GPU.
test: $(DEV)
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -n 2 --dist worksteal $(ARGS)

test-real: $(DEV)
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -q -m real $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

ablation: $(DEV)
	$(BIN)/python -m benchmarks.ablation $(ARGS)

study: presets
	$(BIN)/python -m benchmarks.study --config "$(CONFIG)" --out "runs/study-$(basename $(notdir $(CONFIG)))" $(call flag,data,DATA) $(call flag,limit,LIMIT) $(ARGS)

metaqa: $(READY)
	$(BIN)/python -m benchmarks.metaqa $(call flag,data,DATA) $(ARGS)

tabmwp: $(READY)
	$(BIN)/python -m benchmarks.tabmwp $(call flag,data,DATA) $(ARGS)

bench: $(DEV)
	$(BIN)/python -m benchmarks.speed $(call flag,data,DATA) $(ARGS)
	$(BIN)/python -m benchmarks.release $(call flag,data,DATA)
	$(BIN)/python -m benchmarks.serving

bench-gpu: $(DEV)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/.installed-%: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	@touch $@
