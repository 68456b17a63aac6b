name: test
on: [push, pull_request]

jobs:
  conformance:
    runs-on: ubuntu-latest
    env:
      CORE: {% raw %}${{ vars.CORE_REPOSITORY }}{% endraw %}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: >-
          pip install pytest .
          "git+${CORE:?set the repository variable CORE_REPOSITORY}#subdirectory=core"
          "git+$CORE#subdirectory=sdk"
{%- if cookiecutter.shape in ("extends", "accelerator") %}
          "git+$CORE#subdirectory=plugins/llvm"
{%- endif %}
      - run: sdk doctor
      - run: pytest
