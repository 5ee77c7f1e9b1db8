# Save as .github/workflows/models.yml.
name: models

on:
  pull_request:
  push:
    branches: [main]
  schedule:
    # GitHub drops a cache that goes unused for a week.
    - cron: "17 4 * * 1,4"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept today's state as the baseline
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: models-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  measure:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PYTEST_ADDOPTS: >-
        --infer-target=github-hosted
        --infer-report=reports/results.json
        --infer-report=reports/report.html
        --infer-report=reports/report.md
    steps:
      - uses: actions/checkout@v6
        with:
          lfs: true
          # A pull request is compared with the commit that it branched from.
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install -r requirements.txt
      - run: pytest-infer doctor cpu

      - name: Fetch the newest baseline
        if: github.ref == 'refs/heads/main'
        uses: actions/cache/restore@v5
        with:
          path: baseline
          key: infer-baseline-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: infer-baseline-

      - name: Compare the change with its base
        if: github.ref != 'refs/heads/main'
        run: pytest --infer-against="origin/${GITHUB_BASE_REF:-main}"
      - name: Compare main with the baseline, which shows slow drift
        if: github.ref == 'refs/heads/main' && !inputs.accept
        run: pytest --infer-baseline=baseline --infer-save-baseline=baseline
      - name: Accept today's state
        if: github.ref == 'refs/heads/main' && inputs.accept
        run: pytest -o infer_baseline= --infer-save-baseline=baseline

      - name: Keep the baseline
        if: github.ref == 'refs/heads/main' && !cancelled()
        uses: actions/cache/save@v5
        with:
          path: baseline
          key: infer-baseline-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Keep the reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: reports
          path: reports

  # This job runs none of the change's code, so it alone may write. A fork's token cannot.
  comment:
    needs: measure
    if: ${{ !cancelled() && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v7
        continue-on-error: true
        with:
          pattern: reports
          merge-multiple: true
      - name: Keep one comment up to date
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          # All workflows comment as one user, so `gh pr comment --edit-last` could overwrite another's.
          mark="<!-- pytest-infer: $GITHUB_WORKFLOW -->"
          { echo "$mark"; cat report.md || echo "The run wrote no report."; } > comment.md
          # shellcheck disable=SC2016
          ours='first(.[] | select(.user.login == "github-actions[bot]" and (.body | startswith($mark))) | .id)'
          id=$(gh api --paginate "repos/$GH_REPO/issues/$NUMBER/comments" | jq --arg mark "$mark" "$ours" | tail -n 1)
          if [ "$id" ]; then
            gh api --silent --method PATCH "repos/$GH_REPO/issues/comments/$id" --field body=@comment.md
          else
            gh pr comment "$NUMBER" --body-file comment.md
          fi || echo "::warning::The comment was not posted. The report is in the run's summary."
