"""What a Dockerfile's instructions do, on bubblewrap. Those that need a registry are in tests/engines."""

import gzip
import hashlib
import os
import tarfile

import pytest

from sandlot import CommandFailed, InvalidArgument, Sandbox, SandlotError, Secret, Unsupported
from sandlot.builder import runner
from sandlot.config import BoxFlags, load, needs_building
from support import images
from support.command_line import sandlot
from support.projects_to_build import BASE, project, rootfs, write

pytestmark = pytest.mark.needs("skopeo", "umoci")
# The real one, which does not remember what other tests have resolved.
RESOLVE_REGISTRIES = runner._resolve_registries
TOKEN = "a-dummy-token-0123456789"


def out(box, command):
    return box.run(command).check().stdout


def files_in(box, top):
    return out(box, f"cd {top} && find . ! -type d | sort | cut -c3-").split()


def test_variables_users_and_folders(build):
    box = build(
        r"""
        ARG GREETING=hello UNSET
        ENV A="one  two" B=${UNSET:-default} \
            # A comment inside an instruction.
            C=${GREETING:+set}
        ENV OLD_FORM $A and 'more'
        ENV A=new D=$A PATH=/extra:$PATH SHORT=${GREETING%l*}
        ARG TARGETOS TARGETARCH
        WORKDIR /srv
        USER app
        WORKDIR $GREETING
        RUN echo "$GREETING ${UNSET-unset} $TARGETOS/$TARGETARCH $HOME $(id -u):$(id -g) $PWD" > seen
        SHELL ["/bin/sh", "-c", "echo \"$0\" > shell"]
        RUN not a command
        RUN ["touch", "$A"]
        LABEL a=b
        EXPOSE 80
        VOLUME /srv
        HEALTHCHECK --interval=5s CMD false
        STOPSIGNAL SIGINT
        ENTRYPOINT ["false"]
        CMD false
        """,
        build_args={"GREETING": "hallo"},
        env={"C": "mine", "PATH": "/first:$PATH"},
    )
    assert (box.workdir, out(box, "id -u")) == ("/srv/hallo", "1200\n")
    seen = f"hallo unset linux/{images.ARCHITECTURE} /home/app 1200:1300 /srv/hallo\n"
    assert out(box, "cat seen shell; ls") == f"{seen}not a command\n$A\nseen\nshell\n"
    values = out(box, 'echo "$A|$B|$C|$D|$OLD_FORM|$SHORT|${GREETING-gone}"')
    assert values == "new|default|mine|one  two|one  two and more|hal|gone\n"
    assert out(box, "echo $PATH").startswith("/first:/extra:/usr/local/sbin:")


def test_the_callers_user_and_folder_win(build):
    box = build("USER app\nWORKDIR /app\n", user="root", workdir="/elsewhere")
    assert out(box, "id -u; pwd") == "0\n/elsewhere\n"


def test_copy_follows_dockers_rules(build, folder):
    write(folder, {"src/a.txt": "a", "src/sub/b.md": "b", "run.sh": "x", "one.txt": "1", "two words": "2"})
    (folder / "run.sh").chmod(0o750)
    os.utime(folder / "run.sh", (1e9, 1e9))
    (folder / "src/link").symlink_to("/etc/passwd")
    (folder / "src/empty").mkdir()
    (folder / "alias").symlink_to("one.txt")
    box = build(
        """
        COPY src /contents
        COPY --link one.txt /out/renamed
        COPY one.txt /out
        WORKDIR /out
        COPY ["two words", "alias", "run.sh", "several/"]
        COPY *.txt absent* src/*/*.md wild/
        COPY --chown=app --chmod=640 one.txt owned/deep/
        COPY --chown=7:staff --chmod=u+x,go= one.txt numbered
        COPY --parents src/./sub/b.md **/a.txt parents/
        COPY --exclude=*.txt --exclude=link src excluded
        """
    )
    assert files_in(box, "/contents") == ["a.txt", "link", "sub/b.md"]
    assert out(box, "readlink /contents/link; ls -d /contents/empty") == "/etc/passwd\n/contents/empty\n"
    assert " ".join(files_in(box, "/out")) == (
        "excluded/sub/b.md numbered one.txt owned/deep/one.txt parents/src/a.txt parents/sub/b.md renamed "
        "several/alias several/run.sh several/two words wild/b.md wild/one.txt"
    )
    assert (
        out(box, "stat -c '%a %Y' several/run.sh; stat -c %F several/alias")
        == "750 1000000000\nregular file\n"
    )
    assert out(box, "stat -c %a owned/deep/one.txt numbered") == "640\n700\n"
    owners = out(box, "stat -c %u:%g owned owned/deep/one.txt numbered renamed").split()
    assert owners == (
        ["1200:1300", "1200:1300", "7:50", "0:0"] if box.info.users == "enforced" else ["0:0"] * 4
    )


def test_dockerignore(build):
    ignore = "\ufeff# A comment\r\n*.tar\r\n!rootfs.tar\r\n**/*.log\r\nvendor\r\n!vendor/keep\r\n.*\r\n"
    files = dict.fromkeys(("a.log", "src/b.log", "src/c", "vendor/drop", "vendor/keep/d", "x.tar"), "")
    box = build("COPY . /all\nCOPY *.* /wild/\n", {**files, ".dockerignore": ignore})
    assert files_in(box, "/all") == ["Dockerfile", "rootfs.tar", "src/c", "vendor/keep/d"]
    assert files_in(box, "/wild") == ["rootfs.tar"]
    with pytest.raises(InvalidArgument, match=r"(?s)line 3: COPY.*'src/b.log' is left out .* \.dockerignore"):
        build("COPY src/b.log /\n")


def test_add_unpacks_a_tar_inside_the_box(build, tmp_path):
    entries = [
        images.entry("dir/file", b"in", mode=0o604, uid=1200),
        images.entry("dir/twin", kind=tarfile.LNKTYPE, linkname="dir/file"),
        images.entry("../../above", b"up"),
        images.link("way-out", tmp_path),
        images.entry("way-out/written", b"no"),
    ]
    files = {"packed.bin": gzip.compress(images.tar(entries)), "fake.tar": bytes(2048)}
    box = build(
        f"RUN mkdir -p {tmp_path}\nADD packed.bin fake.tar /added/\nCOPY packed.bin /copied/\n", files
    )
    assert files_in(box, "/added") == ["above", "dir/file", "dir/twin", "fake.tar", "way-out"]
    assert out(box, "stat -c '%a %h' /added/dir/twin; ls /copied") == "604 2\npacked.bin\n"
    assert box.files.exists(tmp_path / "written") and not (tmp_path / "written").exists()


def test_heredocs(build):
    box = build(
        """
        ARG WHO=world
        COPY <<plain <<-"raw" /docs/
        hello "$WHO"
        plain
        \thello $WHO
        raw
        RUN <<EOF
        echo one > /script
        echo $WHO >> /script
        EOF
        RUN cat <<A > /a && cat <<'B' > /b
        $WHO
        A
        $WHO
        B
        RUN <<EOF
        #!/bin/sh -e
        echo shebang > /c
        EOF
        """
    )
    expected = 'hello "world"\nhello $WHO\none\nworld\nworld\n$WHO\nshebang\n'
    assert out(box, "cat /docs/plain /docs/raw /script /a /b /c") == expected
    assert "sandlot" not in out(box, "ls -a /")


def test_only_the_stages_that_are_needed_are_built(build, steps_run):
    dockerfile = """
        FROM ${START} AS Maker
        ENV MADE=yes
        RUN mkdir -p /made/in && echo x > /made/in/x.so && ln -s in /made/link && chown 1200 /made/in/x.so
        FROM not.a.registry.invalid/image AS unused
        RUN false
        FROM scratch AS files
        COPY note /notes/
        FROM base
        COPY --from=maker /made/link /followed
        COPY --from=1 /made/*/*.so /wild/
        COPY --from=files / /
        """
    box = build(dockerfile, {"note": "n"}, base=f"ARG START=base\n{BASE}")
    assert (
        out(box, "cat /followed/x.so /wild/x.so /notes/note; echo ${MADE-}; id -u app") == "x\nx\nn\n1200\n"
    )
    assert out(box, "stat -c %u /followed/x.so") == ("1200\n" if box.info.users == "enforced" else "0\n")
    assert "RUN false" not in steps_run()
    assert (
        out(build(dockerfile, base=f"ARG START=base\n{BASE}", build_target="maker"), "echo $MADE") == "yes\n"
    )
    assert steps_run() == []


def test_an_image_with_no_shell(build):
    box = build("COPY program /bin/busybox\n", {"program": images.busybox()[1][1]}, base="FROM scratch\n")
    assert box.files.stat("/bin/busybox").is_file and box.run("true").exit_code
    assert build("", base="FROM scratch\n").files.list("/etc")


def test_hard_links_in_a_root_filesystem_stay_one_file(build):
    twin = images.entry("a-twin", kind=tarfile.LNKTYPE, linkname="bin/busybox")
    files = {"rootfs.tar": images.tar([*images.busybox(), twin])}
    box = build("FROM base\nCOPY --from=base /a-twin /alone\n", files)
    assert out(box, "stat -c %h /a-twin /bin/busybox /alone") == "2\n2\n1\n"
    assert box.files.read("/alone") == box.files.read("/bin/busybox")


@pytest.mark.slow
def test_mounts_last_for_one_step(build):
    dockerfile = """
        RUN mkdir /data && echo old > /data/old && echo tool > /tool
        FROM base AS last
        RUN --mount=type=cache,target=/data --mount=type=tmpfs,target=/new/tmp \\
            ls /data > /first && echo cached >> /data/new && touch /new/tmp/x
        WORKDIR /work
        RUN --mount=type=cache,target=/data --mount=source=src,target=.,rw \\
            --mount=type=bind,from=base,source=/tool,target=/opt/tool --mount=type=ssh \\
            cat /data/new file /opt/tool > /second && touch written
        """
    box = build(dockerfile, {"src/file": "bound\n"})
    assert out(box, "cat /first /second; ls /data /work") == "cached\nbound\ntool\n/data:\nold\n\n/work:\n"
    assert not box.files.exists("/new") and not box.files.exists("/opt/tool")
    again = dockerfile.replace("/first", "/again")
    assert out(build(again), "cat /again") == "new\n"
    assert out(build(again, rebuild=True), "cat /again") == ""


class TestWalls:
    def test_a_step_has_none_of_the_callers_variables_mounts_or_files(self, build, tmp_path, monkeypatch):
        monkeypatch.setenv("OF_THE_HOST", "host-value")
        (tmp_path / "private").write_text("private")
        box = build(
            f"ARG OF_THE_HOST\nRUN env > /seen; cat /mounted {tmp_path}/private >> /seen; true\n",
            env={"OF_THE_BOX": "box-value"},
            mounts={"/mounted": tmp_path / "private"},
            secrets=[Secret("API_TOKEN", TOKEN, hosts=["api.test"])],
        )
        seen = out(box, "cat /seen")
        assert "PATH=" in seen
        assert not [word for word in ("host-value", "box-value", "API_TOKEN", "private") if word in seen]

    def test_a_step_has_the_boxs_limits(self, build):
        with pytest.raises(CommandFailed, match=r"(?s)line 3: RUN head.*(disk|space)"):
            build("RUN head -c 64000000 /dev/zero > /large\n", disk="16MiB")
        bomb = gzip.compress(images.tar([images.entry("large", bytes(64 << 20))]), 1)
        with pytest.raises(SandlotError, match=r"(?s)line 3: ADD.*disk limit"):
            build("ADD bomb /\n", {"bomb": bomb}, disk="16MiB")

    @pytest.mark.parametrize(
        "instruction",
        [
            "COPY ../private /",
            "COPY src/../../private /",
            "COPY ../pri* /",
            "COPY file-link /",
            "COPY folder-link/private /",
            "ADD *-link /out/",
            "RUN --mount=source=folder-link,target=/in true",
        ],
    )
    def test_nothing_outside_the_context_is_read(self, build, folder, instruction, steps_run):
        (folder.parent / "private").write_text("private")
        (folder / "file-link").symlink_to("../private")
        (folder / "folder-link").symlink_to(folder.parent)
        with pytest.raises(InvalidArgument, match=r"(?s)line 3: .* leads outside the build context"):
            build(f"{instruction}\n")
        assert steps_run() == []

    @pytest.mark.parametrize("name", ["Dockerfile", ".dockerignore"])
    def test_nor_is_a_dockerfile_that_links_out(self, folder, name):
        project(folder, "")
        (folder.parent / "private").write_text("hunter2 [")
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to("../private")
        with pytest.raises(InvalidArgument, match="leads outside") as caught:
            Sandbox.create("bubblewrap", image=str(folder))
        assert "hunter2" not in str(caught.value)

    @pytest.mark.parametrize(
        "path", ["./rootfs.tar", "rootfs.tar", "/tmp", "~/x", "oci:layout", "docker://a"]
    )
    def test_an_image_is_never_a_local_path(self, build, folder, path, monkeypatch):
        monkeypatch.chdir(folder)
        for instruction in (f"FROM {path}", f"COPY --from={path} / /"):
            with pytest.raises(InvalidArgument, match="may not start from a path"):
                build(f"{instruction}\n")

    def test_a_step_has_the_callers_network_and_no_more(self, build, serve):
        server = serve(lambda request: request.answer(b"served"))
        url, allowed = f"http://files.test:{server.port}/dir/file.txt?q", f"files.test:{server.port}"
        for instruction in (f"RUN wget -qO /got {url}", f"ADD {url} /got"):
            with pytest.raises(SandlotError, match=rf"(?s)line 3: .*refused.*{allowed}"):
                build(f"{instruction}\n")
        with pytest.raises(CommandFailed):
            build(f"RUN --network=none wget -qO /got {url}\n", network=[allowed])
        assert server.seen == []
        checksum = hashlib.sha256(b"served").hexdigest()
        box = build(
            f"RUN wget -qO /got {url}\nADD --checksum=sha256:{checksum} {url} /in/\n", network=[allowed]
        )
        assert out(box, "cat /got /in/file.txt; stat -c %a /in/file.txt") == "servedserved600\n"
        with pytest.raises(SandlotError, match=f"does not match --checksum. It is sha256:{checksum}"):
            build(f"ADD --checksum=sha256:{'0' * 64} {url} /in/\n", network=[allowed])

    def test_only_a_step_that_names_its_client_gets_gos_registry(self, build, monkeypatch):
        monkeypatch.setenv("GOPROXY", "https://mirror.test")
        monkeypatch.setattr(runner, "_resolve_registries", RESOLVE_REGISTRIES)
        box = build('RUN echo "[$GOPROXY]" >/seen\nRUN go mod download; echo "[$GOPROXY]" >>/seen\n')
        assert box.files.read_text("/seen") == "[]\n[https://mirror.test]\n"

    def test_add_fetches_over_tls_unless_the_host_is_denied(self, build, serve):
        server = serve(lambda request: request.answer(b"served"), name="files.test")
        allowed = f"files.test:{server.port}"
        with pytest.raises(SandlotError, match="refused"):
            build(f"ADD https://{allowed}/a /got\n", network=[allowed], deny=["files.test"])
        assert server.connections == 0
        assert out(build(f"ADD https://{allowed}/a /got\n", network=[allowed]), "cat /got") == "served"

    def test_a_secret_is_a_placeholder_in_the_step_that_asks(self, build):
        dockerfile = """
            RUN --mount=type=secret,id=api-token --mount=type=secret,id=API_TOKEN,env=COPY \\
                --mount=type=secret,id=absent \\
                ls /run/secrets > /names && cat /run/secrets/api-token > /file && echo -n $COPY > /variable
            RUN echo "${API_TOKEN-none} ${COPY-none}" > /later
            """
        box = build(dockerfile, secrets=[Secret("API_TOKEN", TOKEN, hosts=["api.test"])])
        assert out(box, "cat /file") == out(box, "cat /variable") not in ("", TOKEN)
        assert out(box, "cat /names /later") == "api-token\nnone none\n"
        assert not box.files.exists("/run/secrets")


@pytest.mark.parametrize(
    ("instruction", "error", "words"),
    [
        ("RUNN true", InvalidArgument, "unknown instruction: RUNN"),
        ("RUN <<EOF\ntrue", InvalidArgument, "unterminated heredoc"),
        ("RUN", InvalidArgument, "needs an argument"),
        ("COPY absent /", InvalidArgument, "no 'absent' in the build context"),
        ("COPY rootfs.tar", InvalidArgument, "a source and a destination"),
        ("COPY --chwon=1 rootfs.tar /", InvalidArgument, "Did you mean '--chown'"),
        ("COPY --chmod=rwx rootfs.tar /", InvalidArgument, "must be a mode"),
        ("COPY --from=base /a /", InvalidArgument, "must come before"),
        ("ENV A=${B:?needed}", InvalidArgument, "B: needed"),
        ("SHELL bash -c", InvalidArgument, "JSON list"),
        ("FROM --platform=linux/s390x base", Unsupported, "--platform"),
        ("ADD https://example.test/a.git /", Unsupported, "git clone"),
        ("RUN --network=host true", Unsupported, "host's network"),
        ("RUN --security=insecure true", Unsupported, "privileges"),
        ("RUN --mount=type=ssh,required true", Unsupported, "SSH agent"),
        ("RUN --mount=type=secret,id=key,required=true true", InvalidArgument, r"Secret\('KEY'"),
        ("RUN --mount=type=cache true", InvalidArgument, "needs a target"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(build, steps_run, instruction, error, words):
    with pytest.raises(error, match=f"(?s)Dockerfile, line 3: .*{words}"):
        build(f"{instruction}\n")
    assert steps_run() == []


def test_a_step_that_fails_is_named_with_its_output(build):
    with pytest.raises(CommandFailed) as caught:
        build("\n# Two lines.\nRUN echo on stdout; \\\n  echo on stderr >&2; exit 7\n")
    first, *rest = str(caught.value).split("\n")
    assert first.endswith("/Dockerfile, line 4: RUN echo on stdout; echo on stderr >&2; exit 7")
    assert {"on stdout", "on stderr"} <= set(rest) and caught.value.result.exit_code == 7
    with pytest.raises(InvalidArgument, match=r"(?s)line 3: COPY.*no user 'bob' in /etc/passwd"):
        build("COPY --chown=bob Dockerfile /\n")
    with pytest.raises(InvalidArgument, match=r"(?s)line 4: COPY.*no '/absent' in base"):
        build("FROM base\nCOPY --from=base /absent /\n")
    assert Sandbox.list() == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(folder, sandlot_create, encoding):
    text = f"# escape=`\n{BASE}RUN echo caf\xe9 `\n  > /a\nRUN <<EOF\necho b > /b\nEOF"
    write(folder, {"rootfs.tar": rootfs(), "Dockerfile": text.replace("\n", "\r\n").encode(encoding)})
    assert out(sandlot_create("bubblewrap", image=str(folder)), "cat /a /b") == "caf\xe9\nb\n"


def test_a_provider_that_cannot_build_says_what_to_do(folder):
    with pytest.raises(Unsupported, match=r"can't build .*docker build"):
        Sandbox.create("subprocess", image=project(folder, ""))
    with pytest.raises(InvalidArgument, match="need a Dockerfile"):
        Sandbox.create("bubblewrap", build_args={"A": "b"})


def test_the_command_line_shows_each_step_once(folder):
    dockerfile = f"{BASE}ARG WORD\nRUN echo $WORD > /word\nFROM base AS other\nRUN false\n"
    write(folder, {"rootfs.tar": rootfs(), "docker/Dockerfile.dev": dockerfile})
    flags = "--image docker/Dockerfile.dev --build-context . --build-arg WORD=hi --build-target base"
    first, second = (sandlot("run", *flags.split(), "--", "cat", "/word", cwd=folder) for _ in range(2))
    assert (first.stdout, second.stdout, second.stderr) == (b"hi\n", b"hi\n", b"")
    assert b"[base 2/2] RUN echo $WORD > /word\n" in first.stderr


def test_the_settings_file_and_the_flags(folder):
    settings = (
        'image = "Dockerfile"\nbuild_context = "src"\nbuild_target = "a"\n[build_args]\nA = 1\nB = "b"\n'
    )
    write(folder, {"sandlot.toml": settings, "Dockerfile": ""})
    config = load(folder / "sandlot.toml")
    assert BoxFlags(build_arg=["B=flag"], build_target="b").create_arguments(config) == {
        "image": str(folder / "Dockerfile"),
        "build_context": folder / "src",
        "build_target": "b",
        "build_args": {"A": "1", "B": "flag"},
    }
    assert BoxFlags(image="debian").create_arguments(config) == {"image": "debian"}
    assert (needs_building(str(folder)), needs_building("debian")) == (True, False)
