"""Train a causal language model on a reward, by group relative policy optimization."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import nn

from acctrain import Rounds, UsageError, hf
from acctrain.files import Example, Request, Table, fixed_permutation
from acctrain.recipes.base import FileRecipe, PlainScoring
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.dropout import train_as_evaluated
from acctrain.recipes.common.examples import held_out_rows
from acctrain.recipes.common.language_models import (
    USUAL_HELD_OUT,
    LanguageModelMixin,
    LanguageModelReading,
    goes_without_template,
    language_model_facts,
    open_language_model,
    tokenize_for_language_model,
)
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.grpo import prompts
from acctrain.recipes.grpo.fields import BUILT_IN_REWARDS, GRPOFields
from acctrain.recipes.grpo.groups import Answer, Sample, evaluation_sample, examples_of, training_samples, why_useless
from acctrain.recipes.grpo.loss import Batching, Objective, evaluation_scores
from acctrain.recipes.grpo.prompts import Question, Questions
from acctrain.recipes.grpo.rewards import Rewards

_TOKENS_A_PASS = 1024  # on a CPU
_EVALUATED_AT_ONCE = 128
_ANSWERS_SHOWN = 10
_SAMPLES_SHOWN = 3
_ANSWERS_CHECKED = 16
_SHOWN_CHARACTERS = 500


@dataclass(frozen=True, kw_only=True)
class GRPOReading(LanguageModelReading):
    """This is the reading of `GRPO`."""

    rewards: Rewards
    objective: Objective


@dataclass(kw_only=True)
class GRPO(GRPOFields, LanguageModelMixin[GRPOReading], FileRecipe[GRPOReading]):
    """Teach a Hugging Face language model to earn a reward, from how its own answers to each prompt compare."""

    command_name = "grpo"
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {
        "warmup": 0.03,
        "weight_decay": 0.0,
        "batch_size": 8,
        "best_metric": "max:eval/reward",
    }
    kept_fields = (*hf.LanguageModelFields.kept_fields, "reward", "label_column")
    noted_fields = (*FileRecipe.noted_fields, "reward", "reward_weights", "max_new_tokens")
    reads_all_columns = True
    trained_per_evaluated = 2  # A training prompt has many answers, and a backward pass.

    # The data

    def open_file(self, source: str, split: str) -> Table:
        return open_source(self, source, split, prompts.NAMES)

    def find_columns(self, table: Table) -> Columns:
        given = given_columns(self, ["messages", "prompt", "response", *self.extra_roles, "label"])
        needs_reference = any(reward in (*BUILT_IN_REWARDS, "auto") for reward in self.rewards)
        return prompts.find_columns(table, given, needs_reference=needs_reference)

    def read(self) -> GRPOReading:
        sources = Sources.open(self)
        is_chat = not goes_without_template(self, self.chat_template)
        model = open_language_model(sources, self, is_chat=is_chat, template=self.chat_template if is_chat else None)
        if "auto" in self.rewards:
            chosen = prompts.choose_reward(model, *sources.train)
            rewards = [chosen if reward == "auto" else reward for reward in self.rewards]
            self.reward = rewards if len(rewards) > 1 else chosen
        functions = Rewards.load(self.rewards, self.reward_weights, self.reward_timeout)
        for table, _ in sources.files:
            functions.check_columns(table.name, table.columns)

        built_in = [name for name in BUILT_IN_REWARDS if name in self.rewards]
        encoder = partial(prompts.encoder_for, built_in)
        records, preprocessing = tokenize_for_language_model(sources, model, encoder, [is_chat], cache_key=built_in)
        examples = sources.split(records, lambda *rows: held_out_rows(self, *rows, usual=USUAL_HELD_OUT))
        model = model.fitted_to(examples.train, self.origin, generated=self.max_new_tokens)
        batching = Batching(model.text.collator)
        epsilons = self.epsilon, self.epsilon_high or self.epsilon
        objective = Objective(batching, self.temperature, *epsilons, self.beta, clips=self.updates > 1)
        rounds = Rounds(
            self.sample,
            updates=self.updates,
            with_reference=partial(objective.with_log_probs, "reference_log_probs") if self.beta else None,
            why_useless=why_useless,
            patience=self.max_useless_rounds,
        )
        data = sources.as_data(
            examples,
            Questions,
            rounds=rounds,
            eval_batch_size=_EVALUATED_AT_ONCE,
            collate=batching,
            length=batching.length,
            packed=model.text.packed,
            max_tokens=model.token_cap(_TOKENS_A_PASS),
            fingerprint=sources.fingerprint(examples, preprocessing),
            example=model.text.show_scored(examples.train[0]),
        )
        return GRPOReading(
            examples=examples,
            data=data,
            base_files=hf.BaseFiles.of(self.model),
            language_model=model,
            facts=language_model_facts(sources, model) | {"chat": is_chat} | self._scoring_facts(),
            rewards=functions,
            objective=objective,
        )

    def fitted_settings(self) -> dict[str, Any]:
        lr = 1e-4 if self.lora_rank else 3e-5
        lr *= min(1, 576 / self.reading.language_model.width)
        return {"epochs": 3 if len(self.reading.examples.train) < 500 else 1, "lr": lr}

    def score_basis(self, metric: str) -> Mapping[str, Any]:
        return {**super().score_basis(metric), "reward": [self.reward, self.reward_weights]}

    def named_code(self) -> list[str]:
        return self.named_functions

    def load_model(self) -> nn.Module:
        model = super().load_model()
        train_as_evaluated(hf.LanguageModel.unwrap(model))
        return model

    # Training

    def generate(self, model: Any, prompts: list[hf.Prompt], temperature: float) -> list[hf.Completion]:
        """Return a completion for each prompt. All of this recipe's generation goes through here."""
        return hf.sample_completions(model, prompts, self.reading.language_model.responder(model).ends, temperature)

    def sample(self, model: Any, questions: list[Question], seeds: list[int], *, training: bool) -> list[Sample]:
        """Answer and reward each question: several times in training, and once, greedily, in evaluation."""
        reading = self.reading
        responder = reading.language_model.responder(model)
        samples = []
        groups = self._complete(model, questions, seeds, training=training)
        for question, seed, group in zip(questions, seeds, groups, strict=True):
            tokens = [completion.tokens for completion in group]
            texts = [responder.answer_in(own) for own in tokens]
            written = [responder.text_of(own) for own in tokens]
            rewards, metrics = reading.rewards.of(question, texts, written, tokens, seed)
            answers = [
                Answer(completion.tokens, completion.log_prob, text, responder.has_ended(completion.tokens), reward)
                for completion, text, reward in zip(group, texts, rewards, strict=True)
            ]
            if training:
                cap = reading.data.max_tokens or _TOKENS_A_PASS
                samples += training_samples(question.ids, answers, metrics, max_tokens=cap, trains_all=bool(self.beta))
            else:
                samples.append(evaluation_sample(question.ids, answers[0], metrics))
        if self.updates > 1:
            return reading.objective.with_log_probs("old_log_probs", model, samples)
        return samples

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        return evaluation_scores(batch) if "shown" in batch else self.reading.objective.scores(model, batch)

    def _complete(
        self, model: Any, questions: Sequence[Question], seeds: Sequence[int], *, training: bool
    ) -> list[list[hf.Completion]]:
        """Return each question's completions. Each has random numbers of its own, from the question's seed."""
        count = self.samples if training else 1
        limit = self.reading.language_model.text.max_length
        requests = [
            hf.Prompt(question.ids.tolist(), min(self.max_new_tokens, limit - len(question.ids)), seed << 32 | number)
            for question, seed in zip(questions, seeds, strict=True)
            for number in range(count)
        ]
        completions = self.generate(model, requests, self.temperature if training else 0.0)
        return [completions[start : start + count] for start in range(0, len(completions), count)]

    # Results

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        questions = self.reading.data.eval
        answers = metrics["answers"]
        ranked = sorted((reward, index) for index, (_, reward) in enumerate(answers) if reward is not None)
        shown = min(_ANSWERS_SHOWN, (len(ranked) + 1) // 2)

        def rows(chosen: list[tuple[float, int]]) -> list[dict[str, Any]]:
            return [_row(questions[index], answers[index][0]) | {"reward": reward} for reward, index in chosen]

        return {
            "Samples": [_row(questions[index], answers[index][0]) for index in _some_of(questions, _SAMPLES_SHOWN)],
            "Best answers": rows(ranked[::-1][:shown]),
            "Worst answers": rows(ranked[:shown]),
        }

    def answered_examples(self, model: Any) -> list[Example]:
        dataset = self.reading.data.eval or self.reading.data.train
        questions = [dataset[index] for index in _some_of(dataset, _ANSWERS_CHECKED)]
        groups = self._complete(model, questions, [0] * len(questions), training=False)
        return [
            example
            for question, (completion,) in zip(questions, groups, strict=True)
            for example in examples_of(question.ids, [completion.tokens])
        ]

    # Exports

    @classmethod
    def predict_file(cls, request: Request) -> None:
        hf.predict_responses(request)

    @classmethod
    def evaluate_file(cls, request: Request) -> Mapping[str, Any]:
        # An export may be anybody's, so what its facts name is never imported.
        if not all(reward in BUILT_IN_REWARDS for reward in request.facts.get("reward") or [None]):
            raise UsageError(
                "This model's reward is a function of your own, which only its run has. Give the run's folder."
            )
        return super().evaluate_file(request)

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        def score(model: Any, questions: list[Question]) -> dict[str, Any]:
            samples = self.sample(model, questions, [0] * len(questions), training=False)
            return evaluation_scores(self.reading.objective.batching(samples))

        return PlainScoring(list, score, length=lambda question: len(question.ids))

    def _scoring_facts(self) -> dict[str, Any]:
        """Return the fields with which an export is scored alone. It never names code."""
        is_built_in = all(reward in BUILT_IN_REWARDS for reward in self.rewards)
        facts = {"reward": self.rewards, "reward_weights": self.reward_weights} if is_built_in else {}
        return facts | {"max_new_tokens": self.max_new_tokens}


def _row(question: Question, answer: str) -> dict[str, Any]:
    row = {"prompt": question.text[-_SHOWN_CHARACTERS:], "answer": answer}
    return row | ({"reference": question.reference[-_SHOWN_CHARACTERS:]} if question.reference else {})


def _some_of(questions: Questions, count: int) -> list[int]:
    """Return the indices of a few questions, which are the same each time."""
    return sorted(fixed_permutation(len(questions))[:count].tolist())
