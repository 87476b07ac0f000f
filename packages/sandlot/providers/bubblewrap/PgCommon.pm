# From sandlot. Perl finds this before the module of the same name that Debian's PostgreSQL tools share.
#
# Started by root, those tools give files to the user postgres, become that user, and check both. In a box with
# one user id, root can do neither. So there they are run as postgres from the start, and the files are that
# user's. In any other box this only loads the real module.
use strict;

sub _sandlot_has_one_id {
    open my $map, '<', '/proc/self/uid_map' or return 0;
    my $count = 0;
    $count += (split ' ')[2] for <$map>;
    return $count == 1;
}

my $one_id = $0 =~ m{(?:^|/)pg_\w*clusters?$} && _sandlot_has_one_id();
# The server takes this key for its own, and then refuses it if a group may read it.
chmod 0600, '/etc/ssl/private/ssl-cert-snakeoil.key' if $one_id;

if ($one_id and $> == 0 and getpwnam 'postgres') {
    # The tools run in taint mode. They are about to lose privilege, not to gain any.
    my @command = map { /(.*)/s } $0, @ARGV;
    delete @ENV{qw(IFS CDPATH ENV BASH_ENV)};
    $ENV{PATH} = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';
    exec 'runuser', '-u', 'postgres', '--', @command or die "runuser: $!\n";
}
require '/usr/share/perl5/PgCommon.pm';
