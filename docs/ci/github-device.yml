# Save as .github/workflows/models-on-device.yml. Set the runner's labels, BACKEND and TARGET.
name: models on device

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      accept:
        description: Accept today's state as the baseline
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: models-on-device-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  measure:
    # A pull request runs its code on your device, so those from forks are left out.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, arm64]
    # TensorRT can take hours over its first engines. Later runs find them in the cache.
    timeout-minutes: 720
    env:
      BACKEND: dla
      TARGET: orin
    steps:
      - uses: actions/checkout@v6
        with:
          lfs: true
          # The baseline's commit is paired with, and the commits since then can accept a change.
          fetch-depth: 0
      - name: Install beside the system's SDK
        run: |
          python3 -m venv --clear --system-site-packages .venv
          # Ubuntu 22.04's own pip cannot build a package from git in such a venv.
          .venv/bin/pip install --upgrade pip
          # On a Jetson, add numpy<2 to this file, since JetPack's OpenCV and PyTorch need it.
          .venv/bin/pip install -r requirements.txt
          # The baseline and the cache of engines stay on the device, outside the checkout.
          echo "BASELINE=$HOME/infer-baselines/$GITHUB_REPOSITORY" >> "$GITHUB_ENV"
          options="-n auto --infer-backend=$BACKEND --infer-target=$TARGET --infer-strict"
          reports="--infer-report=reports/results.json --infer-report=reports/report.html"
          reports="$reports --infer-report=reports/report.md"
          echo "PYTEST_ADDOPTS=$options $reports" >> "$GITHUB_ENV"
      - run: .venv/bin/pytest-infer doctor "$BACKEND"

      - name: Compare the change with the baseline
        if: github.ref != 'refs/heads/main'
        run: .venv/bin/pytest --infer-baseline="$BASELINE"
      - name: Compare main with the baseline, and take in what is new or better
        if: github.ref == 'refs/heads/main' && !inputs.accept
        run: .venv/bin/pytest --infer-baseline="$BASELINE" --infer-save-baseline="$BASELINE"
      - name: Accept today's state
        if: github.ref == 'refs/heads/main' && inputs.accept
        run: .venv/bin/pytest -o infer_baseline= --infer-save-baseline="$BASELINE"

      - name: Keep the reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: reports-${{ env.TARGET }}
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
          pattern: reports-*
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
