# Copy into .gitlab-ci.yml, with either pair of jobs or both.
.models:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
      variables:
        MODE: check
        CACHE_POLICY: pull
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
      variables:
        MODE: advance
        CACHE_POLICY: pull-push
  variables:
    # The commit that is compared with must be there, and so must the commits since then.
    GIT_DEPTH: "0"
  before_script:
    # The other revision's Git LFS files are fetched with this. A shell runner needs it installed.
    - if grep -qs filter=lfs .gitattributes && ! command -v git-lfs; then apt-get update && apt-get install -y git-lfs; fi
    - python3 -m venv --clear --system-site-packages .venv
    # Ubuntu 22.04's own pip cannot build a package from git in such a venv.
    - .venv/bin/pip install --upgrade pip
    - .venv/bin/pip install -r requirements.txt
  script:
    - .venv/bin/pytest-infer doctor "$BACKEND"
    - |
      case "$MODE" in
        check)
          set -- --infer-baseline="$BASELINE"
          if [ "${AGAINST_BASE:-}" ]; then set -- --infer-against="$CI_MERGE_REQUEST_DIFF_BASE_SHA"; fi ;;
        advance) set -- --infer-baseline="$BASELINE" --infer-save-baseline="$BASELINE" ;;
        accept) set -- -o infer_baseline= --infer-save-baseline="$BASELINE" ;;
      esac
      .venv/bin/pytest "$@" --infer-backend="$BACKEND" --infer-target="$TARGET" \
        --infer-report=reports/results.json --infer-report=reports/report.html --junitxml=reports/junit.xml
  artifacts:
    when: always
    paths: [reports/]
    reports:
      junit: reports/junit.xml

models:
  extends: .models
  image: python:3.12
  variables:
    BACKEND: cpu
    TARGET: gitlab-hosted
    # A merge request is compared with the commit that it branched from. The baseline shows slow drift on main.
    AGAINST_BASE: "true"
    BASELINE: baseline
  cache:
    key: infer-baseline
    paths: [baseline/]
    policy: $CACHE_POLICY
    when: always
    # Otherwise a merge request cannot read the cache of a protected branch.
    unprotect: true

# For a shell runner on the device. Set its tag, BACKEND and TARGET.
models on device:
  extends: .models
  tags: [orin]
  # TensorRT can take hours over its first engines. Later runs find them in the cache.
  timeout: 12h
  variables:
    BACKEND: dla
    TARGET: orin
    # On the device, outside the checkout. The runner's user must be able to write there.
    BASELINE: /var/lib/infer-baselines/$CI_PROJECT_PATH
    PYTEST_ADDOPTS: -n auto --infer-strict

# Start one of these by hand, in a pipeline of the default branch, to accept today's state as the baseline.
.accept:
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
      when: manual
      allow_failure: true
      variables:
        MODE: accept
        CACHE_POLICY: pull-push

accept models:
  extends: [models, .accept]

accept models on device:
  extends: [models on device, .accept]
