# Copy into .gitlab-ci.yml, with the hosted jobs, those on the device, or both.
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
        --infer-report=reports/results.json --infer-report=reports/report.html \
        --infer-report=reports/report.md --junitxml=reports/junit.xml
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

# A job's own token cannot comment. Make a project access token with the role Reporter and the scope api, and save
# it as the masked variable INFER_COMMENT_TOKEN of the environment infer-comment. The jobs above then never see it.
.comment:
  rules:
    # A fork's pipeline has no token.
    - if: $CI_PIPELINE_SOURCE == "merge_request_event" && $CI_MERGE_REQUEST_SOURCE_PROJECT_ID == $CI_MERGE_REQUEST_PROJECT_ID
      when: always
  allow_failure: true
  image: alpine
  environment:
    name: infer-comment
    action: access
  variables:
    GIT_STRATEGY: none
    GLAB_SEND_TELEMETRY: "false"
    GLAB_CHECK_UPDATE: "false"
  before_script:
    - apk add glab jq
  script:
    - |
      if [ -z "${INFER_COMMENT_TOKEN:-}" ]; then echo "INFER_COMMENT_TOKEN is not set."; exit 0; fi
      export GITLAB_TOKEN="$INFER_COMMENT_TOKEN" GITLAB_HOST="$CI_SERVER_URL"
      mark="<!-- pytest-infer: $CI_JOB_NAME -->"
      { echo "$mark"; cat reports/report.md || echo "The run wrote no report."; } > comment.md
      notes="projects/$CI_MERGE_REQUEST_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes"
      ours='first(.[] | select(.author.id == $me and (.body | startswith($mark))) | .id)'
      me=$(glab api user | jq .id)
      id=$(glab api --paginate "$notes" | jq --argjson me "$me" --arg mark "$mark" "$ours" | tail -n 1)
      if [ "$id" ]; then method=PUT; else method=POST; fi
      glab api --method "$method" "$notes${id:+/$id}" --field body=@comment.md > /dev/null

comment on models:
  extends: .comment
  needs: [models]

comment on models on device:
  extends: .comment
  needs: [models on device]
