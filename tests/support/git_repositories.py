"""Repositories in the states that people really have them in, for the tests of `git=True`."""

import os
import subprocess

from support import trees

FILES = {"a.txt": "one\ntwo\n", "d/b.txt": "three\n", "run.sh": "#!/bin/sh\n"}


def sh(folder, script):
    """Run a script with the settings that a push will see."""
    done = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def isolate(monkeypatch, home):
    """Give git a user of its own, whose home folder is returned."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / ".config"))
    settings = "[user]\nname=A\nemail=a@example.com\n[init]\ndefaultBranch=main\n"
    settings += '[protocol "file"]\nallow=always\n[uploadpack]\nallowFilter=true\n'
    return trees.write(home, {".config/git/config": settings})


def make(root, script="", init=""):
    """A repository with two commits, after `script`. That may leave a `../work` to be pushed instead."""
    trees.write(root, FILES)
    sh(root, f"git init -q {init}; chmod +x run.sh; git add .; git commit -qm First")
    sh(root, f"echo four >> d/b.txt; git commit -qam Second\n{script}")
    return root.with_name("work") if root.with_name("work").exists() else root


DIVERGE = """git checkout -qb side HEAD~; echo side > d/b.txt; git commit -qam Side
echo more > more; git add more; git commit -qm More; git checkout -q main
"""
# As with LFS, the repository holds a pointer, and the content is kept beside it.
POINTERS = """mkdir ../store; store=$(cd ../store; pwd)
git config --global filter.big.clean "cat > $store/new; id=\\$(cksum < $store/new | tr -d ' ')
    mv $store/new $store/\\$id; echo \\$id"
git config --global filter.big.smudge "cat $store/\\$(tr -d '\\r')"
git config --global filter.big.required true
echo '*.bin filter=big' > .gitattributes; printf 'real\\0data' > 'my model.bin'; seq 5 > d/other.bin
git add .; git commit -qm Big
"""
SUBMODULE = """git clone -q . ../inner; git clone -q . ../deep
(cd ../inner; git remote remove origin; git submodule -q add ../deep deep; git commit -qm Deep)
git submodule -q add ../inner d/sub; git submodule -q update --init --recursive; git commit -qm Sub
"""

# In these nothing is uncommitted that git would discard, so no git command in the box is an edit.
CLEAN = {
    "plain": "",
    "packed": "git tag -am v1 v1 HEAD~; git commit -q --amend -m Again; git gc -q",
    "private files": "chmod 600 a.txt; chmod 700 run.sh; chmod 666 d/b.txt",
    "filemode": "git config core.filemode false; chmod 777 a.txt; chmod 644 run.sh",
    "autocrlf": "git config core.autocrlf true; rm a.txt; git checkout a.txt",
    "autocrlf input": r"""git config --global core.autocrlf input
        printf 'x\r\ny\n' > a.txt; git commit -qam Mixed""",
    "eol": r"""printf '* text=auto\n*.sh eol=crlf\n' > .gitattributes; printf 'x\r\n' > a.txt
        seq 30000 | sed 's/$/\r/' > long; git add .; git commit -qm Eol""",
    "global attributes": r"""echo '*.txt text eol=crlf' > ~/.config/git/attributes
        rm a.txt; git checkout a.txt
        echo '*.sh ident' > .git/info/attributes; echo '$Id$' >> run.sh; git commit -qam Id""",
    "filter": POINTERS,
    "filter and autocrlf": "git config core.autocrlf true; chmod 600 a.txt\n" + POINTERS,
    "symlinks off": """ln -s a.txt l; git add l; git commit -qm Link
        git config core.symlinks false; rm l; git checkout l""",
    "clone": "git clone -q . ../work; cd ../work; git commit -q --allow-empty -m Ahead",
    "shallow": 'git clone -q --depth 1 "file://$PWD" ../work',
    "partial": 'git clone -q --filter=blob:none "file://$PWD" ../work',
    "shared": "git gc -q; git clone -qs . ../work",
    "worktree": "git worktree add -q ../work HEAD~ -b other; echo dirty > a.txt; git add a.txt",
    "detached": "git tag v1 HEAD~; git checkout -q v1",
    "stash": "echo stashed > a.txt; git stash -q",
    "submodules": SUBMODULE,
    "sparse": "git sparse-checkout set --cone other",
    "sparse and partial": 'git clone -q --sparse --filter=blob:none "file://$PWD" ../work',
    "hidden edits": """git update-index --assume-unchanged a.txt; git update-index --skip-worktree run.sh
        echo local | tee -a a.txt run.sh""",
    "global excludes": """echo '*.tmp' > ~/.config/git/ignore; echo '!keep.tmp' > .git/info/exclude
        touch x.tmp keep.tmp""",
    "split index": "git update-index --split-index --index-version 4 --untracked-cache; git status",
    "committed secrets": """echo A=1 > .env; echo '-----BEGIN PRIVATE KEY-----' > d/test.pem
        git add .; git commit -qm Keys""",
}
DIRTY = {
    "edits": "echo x >> a.txt; git mv d e; rm run.sh; echo > new; git add new; echo z | tee u >> new",
    "unborn": "rm -rf .git; git init -q; git add a.txt",
    "intent to add": "echo x > new; git add -N new",
    "edited filtered file": POINTERS + "echo more >> d/other.bin",
    "merge": DIVERGE + "git merge side || git branch -D side",
    "rebase": DIVERGE + "git checkout -q side; ! git rebase main",
    "rebase by patches": DIVERGE + "git checkout -q side; ! git rebase --apply main",
    "cherry-pick": DIVERGE + "git cherry-pick main..side || git branch -D side",
    "revert": "echo five >> d/b.txt; git commit -qam Third; ! git revert HEAD~",
    "bisect": "git commit -q --allow-empty -m Third; git bisect start HEAD HEAD~2",
    "submodule moved and edited": SUBMODULE
    + "cd d/sub; git commit -q --allow-empty -m On; echo x > deep/a.txt",
    "nested repository": "git clone -q . d/nested",
}


def state_of(root):
    """The content and time of every file in a repository, `.git` included."""
    files = (path for path in root.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
