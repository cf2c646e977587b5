# A task for comparing two back ends of lm-eval, from the repository's root. It is no measure of a model.
task: quiz
dataset_path: json
dataset_kwargs:
  data_files:
    test: tools/lm_eval/quiz.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
  - metric: acc_norm
