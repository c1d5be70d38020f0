name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: build
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      contents: write # To attach the files to the release.
      id-token: write # For PyPI's trusted publishing.
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Check that the tag is the package's version
        run: test -f "dist/tallyboard-${GITHUB_REF_NAME#v}.tar.gz"
      - name: Attach the files to a GitHub release
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
      - uses: pypa/gh-action-pypi-publish@release/v1
        if: ${{ vars.PUBLISH_TO_PYPI == 'true' }}
